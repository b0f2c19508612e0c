"""Seconds from a new Python process to its first batch, stage by stage."""

import importlib
import time
from contextlib import closing, contextmanager


def measure(job):
    @contextmanager
    def stage(name):
        start = time.perf_counter()
        yield
        job.record(f"startup/{name}", time.perf_counter() - start, "s")

    with stage("import-raybuffer"):
        importlib.import_module("raybuffer")
    with stage("import-torch-and-ray"):
        from contestants import local, served
    with stage("start-ray"):
        served.start_ray()
    workload = job.workload("control")
    for shards in (1, 4):
        with stage(f"{shards}-shards/serve"):
            replay = served.serve(local.spec_of(workload), shards)
        with stage(f"{shards}-shards/first-store-and-batch"):
            replay.store(workload.rows(workload.batch))
            with closing(replay.batches(workload.batch)) as batches:
                workload.check(next(batches).data)
        with stage(f"{shards}-shards/shutdown"):
            replay.shutdown()
