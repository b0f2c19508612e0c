"""Single rows."""

from dataclasses import dataclass

from raybuffer.core.views.view import View


@dataclass(frozen=True)
class Rows(View):
    """A sample is one row."""
