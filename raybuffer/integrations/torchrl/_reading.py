"""A batch as TorchRL's losses read it."""

from typing import Any

import torch
from tensordict import TensorDict

import raybuffer as rb
from raybuffer.core.field import Key, under
from raybuffer.integrations.torchrl._flags import ABSENT, SCALAR, implied_flags, unsqueezed
from raybuffer.integrations.torchrl._names import REWARD, entries_of
from raybuffer.integrations.torchrl._writing import MASK, STEPS
from raybuffer.kinds._tensordicts import notes_in, put_together


def to_sample(batch: rb.Batch, spec: rb.Spec) -> tuple[TensorDict, dict[str, torch.Tensor]]:
    """The sample, and the entries that say how it was drawn."""
    fields, shape = batch._fields, batch._shape
    places, notes = entries_of(tuple(fields)), notes_in(fields, len(shape))
    entries = implied_flags(fields, len(shape))
    for field, key in places.items():
        entries[key] = fields[field]
    if isinstance(reward := fields.get(("reward",)), torch.Tensor):
        entries[REWARD] = unsqueezed(reward, len(shape))
    for kind, key in notes:
        if kind == ABSENT:
            del entries[key]
        elif kind == SCALAR:
            entries[key] = entries[key][..., 0]

    if batch._steps is not None:
        summed = [places[field] for name in spec.view.sums for field in under(name, places)]
        entries |= _step_counts(batch._placed(batch._steps), summed, entries)
    if batch.mask is not None:
        entries[MASK] = batch.mask
    info = {"index": batch.ids}
    if batch.relabelled is not None:
        info["relabelled"] = batch.relabelled
    if spec.sampler.uses_priorities:
        info["priority_weight"] = batch.weights
    for name, values in info.items():
        entries[(name,)] = values if len(shape) == 1 else values[:, None].expand(shape)
    return put_together(entries, notes, shape, batch._device), info


def _step_counts(steps: torch.Tensor, summed: list[Key], entries: dict[Key, Any]) -> dict[Key, Any]:
    """TorchRL's value estimators need the counts in the shape of the reward.

    If rewards differ in shape, each group also gets counts of its own.
    """

    def like(reward: torch.Tensor) -> torch.Tensor:
        return steps.view(-1, *[1] * (reward.ndim - 1)).expand(reward.shape).contiguous()

    rewards = {key: entries[key] for key in summed if key[0] == "next" and "reward" in key}
    if len({reward.shape for reward in rewards.values()}) == 1:
        return {STEPS: like(next(iter(rewards.values())))}
    counts = {(*key[1:-1], *STEPS): like(r) for key, r in rewards.items() if key[-1] == "reward"}
    return {STEPS: steps.unsqueeze(-1)} | counts
