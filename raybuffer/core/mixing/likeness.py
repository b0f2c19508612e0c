"""Whether several buffers' samples can lie in one batch."""

from collections.abc import Sequence

from raybuffer.core.errors import ConfigError
from raybuffer.core.field import Field, flatten, is_text, label
from raybuffer.core.spec import NStep, Spec


def check_alike(specs: Sequence[Spec]) -> None:
    """The fields of a spec that has no schema yet are left for a later call."""
    first = specs[0].view
    for index, view in enumerate(spec.view for spec in specs):
        found = f"buffers[0] gives {first}, but buffers[{index}] gives {view}"
        if view.shape != first.shape:
            raise ConfigError(f"{found}. A mix needs views whose samples have the same axes.")
        if isinstance(view, NStep) != isinstance(first, NStep):
            raise ConfigError(f"{found}. Only NStep has discounts, so use NStep(1, gamma) too.")

    known = [(i, flatten(spec.schema)) for i, spec in enumerate(specs) if spec.schema is not None]
    for index, fields in known[1:]:
        earliest, expected = known[0]
        for key in expected | fields:
            if (wanted := _as_read(expected.get(key))) != (had := _as_read(fields.get(key))):
                raise ConfigError(
                    f'field "{label(key)}" is {wanted} in buffers[{earliest}], but {had} in '
                    f"buffers[{index}]. A mix needs the same fields: give its buffers one schema."
                )


def _as_read(field: Field | None) -> str:
    """All that a batch shows of a field."""
    if field is None:
        return "absent"
    if is_text(field.dtype):
        return field.dtype.name
    padding = f" with pad={field.pad!r}" if field.pad else ""
    return f"{field.dtype.name} of shape {field.shape}{padding}"
