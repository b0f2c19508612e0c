"""Usage: wait_for_nodes.py COUNT SECONDS. Returns once the running cluster has COUNT nodes."""

import sys
import time

import ray

wanted, seconds = map(int, sys.argv[1:])
deadline, reported = time.monotonic() + seconds, None
ray.init(address="auto", logging_level="ERROR")
while (joined := sum(node["Alive"] for node in ray.nodes())) < wanted:
    if time.monotonic() > deadline:
        sys.exit(f"error: only {joined} of {wanted} nodes joined within {seconds} s.")
    if joined != reported:
        print(f"waiting for nodes: {joined} of {wanted} have joined", file=sys.stderr)
        reported = joined
    time.sleep(0.2)
