"""Squares a Stable-Baselines3 model's settings with a buffer's spec, and says where they differ."""

from __future__ import annotations

import inspect

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

import raybuffer as rb
from raybuffer.core import checks
from raybuffer.core.field import Key, flatten, holds_nothing, label, under
from raybuffer.core.spec import View

DEFAULT_GAMMA = 0.99  # that of every algorithm in the library


def calling_model() -> OffPolicyAlgorithm | None:
    """The model that this call comes from. The library tells a buffer none of its settings."""
    frame = inspect.currentframe()
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(model := frame.f_locals.get("self"), OffPolicyAlgorithm):
            return model
        frame = frame.f_back
    return None


def view_for(n_steps: int | None, gamma: float | None) -> View:
    """The view of a buffer that the adapter makes itself."""
    if n_steps is None or n_steps == 1:
        return rb.Rows()
    model = calling_model()
    if gamma is None and model is None:
        checks.warn(
            f"n_steps={n_steps} needs a discount, and no model made this buffer, so it uses "
            f"{DEFAULT_GAMMA}. Pass gamma."
        )
    return rb.NStep(n_steps, getattr(model, "gamma", DEFAULT_GAMMA) if gamma is None else gamma)


def check_view(n_steps: int | None, gamma: float | None, view: View) -> None:
    """Refuses a given buffer whose samples are not the ones that were asked for."""
    if isinstance(view, rb.Hindsight):
        raise rb.ConfigError(f"{view} needs new rewards for its new goals. Use HerReplayBuffer.")
    if not isinstance(view, rb.Rows | rb.NStep):
        raise rb.ConfigError(f"Stable-Baselines3 learns from Rows or NStep, not {view}.")
    own_gamma = view.gamma if isinstance(view, rb.NStep) else gamma
    if n_steps is not None and (n_steps != view.span or gamma not in (None, own_gamma)):
        asked = f"{n_steps} steps" + ("" if gamma is None else f" with gamma={gamma}")
        raise rb.ConfigError(
            f"n_steps asks for {asked}, but the buffer's view is {view}. "
            f"Give its spec that view, or leave out n_steps and gamma."
        )
    if gamma not in (None, own_gamma):
        checks.warn(f"gamma={gamma} has no effect, since the buffer's view is {view}.")


def check_fields(spec: rb.Spec, ours: dict[Key, rb.Field]) -> None:
    """Refuses a buffer of other fields now, rather than when learning starts."""
    theirs = flatten(spec.schema) if spec.schema else ours
    theirs = {key: f for key, f in theirs.items() if key in ours or not holds_nothing(f)}
    for key in sorted(ours.keys() | theirs.keys()):
        shapes = [f"shape {each[key].shape}" if key in each else "none" for each in (ours, theirs)]
        if shapes[0] != shapes[1]:
            raise rb.ConfigError(
                f'field "{label(key)}": the algorithm has {shapes[0]}, but the buffer {shapes[1]}.'
            )
    if unshared := [key for key in ours if ours[key].next_of and not theirs[key].next_of]:
        checks.warn(
            f"optimize_memory_usage has no effect on a buffer that has a schema already. "
            f'Declare "{label(unshared[0])}" there with next_of.'
        )
    if isinstance(view := spec.view, rb.NStep):
        for names, wanted in ((view.sums, "reward"), (view.lasts, "next_obs")):
            if not {key for name in names for key in under(name, ours)} >= {*under(wanted, ours)}:
                checks.warn(
                    f'{view} gives the first step\'s "{wanted}", so the targets will be wrong. '
                    f"Leave sums and lasts as they are by default."
                )


def warn_of_differences(model: OffPolicyAlgorithm, spec: rb.Spec) -> None:
    """Names each setting of the model that its samples will not follow."""
    view, options = spec.view, model.replay_buffer_kwargs or {}
    gamma = view.gamma if isinstance(view, rb.NStep) else model.gamma
    if gamma != model.gamma:
        checks.warn(
            f"The model has gamma={model.gamma}, but its targets will be discounted by the "
            f"buffer's gamma={gamma}. Give both the same."
        )
    elif options.get("gamma") not in (None, gamma):
        checks.warn(
            f"gamma={options['gamma']} in replay_buffer_kwargs has no effect: targets will be "
            f"discounted by the model's gamma={gamma}."
        )
    for asked in {options.get("n_steps"), model.n_steps if model.n_steps > 1 else None}:
        if asked not in (None, view.span):
            remedy = (
                "Hindsight replay learns from single steps."
                if isinstance(view, rb.Hindsight)
                else f'For a new buffer, pass replay_buffer_kwargs={{"n_steps": {asked}}}. A given '
                f"or loaded one keeps the view of its spec."
            )
            checks.warn(
                f"The model asks for n_steps={asked}, but its buffer gives {view.span}. {remedy}"
            )
    if spec.sampler.uses_priorities:
        checks.warn(
            "Stable-Baselines3 neither updates priorities nor uses importance weights, so any "
            "priorities that others set will bias it. Use sampler=Uniform()."
        )
