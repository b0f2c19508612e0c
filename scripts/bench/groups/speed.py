"""Times the workloads for the contestants of one library."""

import importlib


def measure(job):
    module = importlib.import_module(f"contestants.{job.arguments['module']}")
    for name in job.arguments["workloads"]:
        workload = job.workload(name)
        for operation in module.operations(workload, set(job.arguments["contestants"])):
            job.time_operation(f"speed/{name}/{operation.contestant}", workload, operation)
            del operation  # or two buffers would be held at once
