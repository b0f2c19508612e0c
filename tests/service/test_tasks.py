"""A handle in a Ray task."""

import ray

import raybuffer as rb
from tests.contract.holders import BRIEFLY, PATIENCE


def test_a_task_that_waits_for_rows_lends_its_cpu_to_the_task_that_brings_them(pooled, tmp_path):
    replay, every_cpu = pooled(rb.Spec(8)), {"num_cpus": ray.cluster_resources()["CPU"]}

    def learn():
        (tmp_path / "started").touch()
        with replay.batches(2, timeout=3 * PATIENCE) as batches:
            return next(batches)["x"].tolist()

    learned = ray.remote(learn).options(**every_cpu).remote()
    while not (tmp_path / "started").exists():
        assert not ray.wait([learned], timeout=BRIEFLY)[0]
    collected = ray.remote(lambda: ray.get(replay.store({"x": [7]}))).options(**every_cpu).remote()
    assert ray.get([learned, collected])[0] == [7, 7]
