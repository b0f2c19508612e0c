"""What a spec will need, worked out before it is started."""

from dataclasses import dataclass

from raybuffer.core import checks
from raybuffer.core.errors import ConfigError
from raybuffer.core.memory.machine import size_text
from raybuffer.core.ring.budget import bookkeeping_bytes, slots_for
from raybuffer.core.rows.chunk import aligned, expected_parts
from raybuffer.core.rows.layout import layout_of
from raybuffer.core.spec import Spec


@dataclass(frozen=True)
class Footprint:
    """The bytes that a full buffer takes, over all its shards."""

    least: int  # what the schema alone fixes
    expected: int  # if stacks overlap as declared; compressed fields count at their full size
    most: int | None  # if nothing can be shared; None if a field's size varies without bound

    def __str__(self) -> str:
        if self.least == self.most:
            return size_text(self.least)
        most = "no bound" if self.most is None else size_text(self.most)
        return (
            f"about {size_text(self.expected)} (at least {size_text(self.least)}; at most {most})"
        )


def footprint(spec: Spec) -> Footprint:
    """The memory, or with `Disk` the disk space, that a full buffer of this spec needs."""
    if checks.instance("spec", spec, Spec).schema is None:
        raise ConfigError("The size of a row depends on the schema. Give the spec one.")
    assert spec.schema is not None
    layout = layout_of(spec.schema)
    least = most = layout.row_bytes + bookkeeping_bytes(spec, layout)
    expected = least + expected_parts(layout)
    for column in layout.outside:
        part = aligned(column.nbytes // column.parts)
        most += column.parts * (aligned(part + part // 255 + 16) if column.compressed else part)
        if column.key not in layout.follows and not column.compressed:
            least += part
    slots = slots_for(spec, spec.capacity)
    # A queue may overshoot, and takes any update.
    bound, budget = (None, 2) if spec.sampler.takes_rows else (spec.max_bytes, 1)
    budget *= spec.max_bytes or slots * most
    totals = [min(slots * row, budget) for row in (least, expected, most)]
    varies = any(column.axes for column in layout.outside)
    return Footprint(totals[0], totals[1], bound if varies else totals[2])
