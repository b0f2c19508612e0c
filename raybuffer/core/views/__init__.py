"""What a sample is. A new view is a file here, and an entry in `VIEWS`."""

from raybuffer.core.views.episodes import Episodes
from raybuffer.core.views.group import Group
from raybuffer.core.views.hindsight import Hindsight
from raybuffer.core.views.nstep import NStep
from raybuffer.core.views.rows import Rows
from raybuffer.core.views.view import View
from raybuffer.core.views.window import Window

VIEWS: list[type[View]] = [Rows, NStep, Window, Episodes, Hindsight, Group]
