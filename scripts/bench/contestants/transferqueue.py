"""TransferQueue's client API, with its default storage and `GRPOGroupNSampler`.

The settings are the fastest found: one storage unit, one thread for torch and one for ZeroMQ. Rows
travel as a `NonTensorStack` of arrays, since nested tensors are slower to build and to split.
Scores are put, and rows cleared, while the next rows are read.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pipeline
import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from pipeline import GROUP, READ
from tensordict import NonTensorStack, TensorDict

PARTITION = "rollouts"
FIELDS = ["tokens", "logprobs", "reward"]


def operations(case, wanted):
    with pipeline.rounds("transferqueue", _actors(), case, Client) as operation:
        yield operation


@cache
def _actors():
    # The controller and the storage unit each reserve a CPU.
    ray.init(address="local", num_cpus=3, include_dashboard=False, log_to_driver=False)
    settings = {
        "controller": {"sampler": tq.GRPOGroupNSampler(GROUP)},
        "backend": {"SimpleStorage": {"num_data_storage_units": 1}},
    }
    tq.init(OmegaConf.create(settings, flags={"allow_objects": True}))
    return pipeline.start_actors()


class Client:
    def __init__(self):
        tq.init()
        self._client, self._behind = tq.get_client(), ThreadPoolExecutor(1)

    def pack(self, sequences):
        """With no prompt: here a group is any rows that were written one after another."""
        return TensorDict({"tokens": NonTensorStack(*sequences)}, [len(sequences)])

    def generate(self, writes):
        for rows in writes:
            self._client.put(rows, partition_id=PARTITION)

    def score(self, reads):
        puts = []
        for _ in range(reads):
            meta, rows = self._read("score", ["tokens"])
            logprobs, rewards = pipeline.scores(rows["tokens"].tolist())
            scores = {"logprobs": NonTensorStack(*logprobs), "reward": torch.from_numpy(rewards)}
            puts.append(self._behind.submit(self._client.put, TensorDict(scores, [READ]), meta))
        for put in puts:
            put.result()

    def train(self, reads):
        batches, clears = [], []
        for _ in range(reads):
            meta, rows = self._read("train", FIELDS)
            batches.append((_tensors(rows["tokens"]), _tensors(rows["logprobs"]), rows["reward"]))
            clears.append(self._behind.submit(self._client.clear_samples, meta))
        for clear in clears:
            clear.result()
        return batches

    def unpack(self, batch):
        return zip(*batch, strict=True)

    def held(self):
        return self._client.get_meta(["tokens"], 0, PARTITION, mode="force_fetch").size

    def close(self):
        self._behind.shutdown()

    def _read(self, task, fields):
        meta = self._client.get_meta(fields, READ, PARTITION, task_name=task)
        return meta, self._client.get_data(meta)


def _tensors(stack):
    """That the caller may write to. Only read-only arrays are copied."""
    return [torch.from_numpy(a if a.flags.writeable else a.copy()) for a in stack.tolist()]
