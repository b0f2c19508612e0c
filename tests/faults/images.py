"""A real shard in this process, and its kept memory as a kill at any instant would leave it.

An exception would be a poor stand-in for `kill -9`, since `finally` blocks would run. Instead the
memory is copied before every line, and a new shard is started on each copy.
"""

import contextlib
import itertools
import os
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import raybuffer as rb
from raybuffer.service.memory_files import OpenFile, memory_file

SOURCE = str(Path(rb.__file__).parent)


class Image(NamedTuple):
    files: dict  # each one's size, and its bytes up to the last that was ever written
    notes: dict
    line: str = ""


class Host:
    """What outlives a shard's process: its keeper's files, and its notes in the cluster's store."""

    obstacle = None

    def __init__(self, image=None):
        self.files, self.notes = {}, dict(image.notes) if image else {}
        for name, (size, content) in image.files.items() if image else ():
            file = self.files[name] = memory_file(name)
            file.write(content)
            file.truncate(size)

    def take_over(self):
        return _reopened(self.files)

    def hold(self, files):
        self.files = _reopened(files)

    def is_missing(self):
        return False

    def image(self, line=""):
        files = {name: content_of(file.fileno()) for name, file in self.files.items()}
        return Image(files, dict(self.notes), line)


def _reopened(files):
    """With offsets of their own, since taking an image moves them between any two lines."""
    return {name: OpenFile.of(file).open("r+b") for name, file in files.items()}


def content_of(descriptor):
    end = 0
    with contextlib.suppress(OSError):
        while True:
            end = os.lseek(descriptor, os.lseek(descriptor, end, os.SEEK_DATA), os.SEEK_HOLE)
    return os.fstat(descriptor).st_size, os.pread(descriptor, end, 0)


@contextlib.contextmanager
def every_image(host, on_change):
    """Collects each distinct image that the block passes through. The list is full at its end."""
    images, tracer = [host.image("the start")], sys.gettrace()

    def look(line):
        image = host.image(line)
        if image[:2] != images[-1][:2]:
            on_change()
            images.extend([*_between(images[-1], image), image])

    def trace(frame, event, _):
        if frame.f_code.co_filename.startswith(SOURCE):
            look(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            return trace

    sys.settrace(trace)
    try:
        yield images
    finally:
        sys.settrace(tracer)
    look("the end")


def _between(before, after):
    """One line may copy many bytes, and a kill can stop it after a few or halfway."""
    for name in before.files.keys() & after.files.keys():
        (old_size, old), (size, new) = before.files[name], after.files[name]
        if size < old_size or new == old:
            continue
        old = old.ljust(len(new), b"\0")
        changed = np.flatnonzero(np.frombuffer(old, np.uint8) != np.frombuffer(new, np.uint8))
        if name.startswith("journal"):  # it grows as it is written
            stops, old = [old_size + 3, (old_size + size) // 2], b""
        else:  # a word is stored whole
            words = np.unique(changed // 8)
            stops = [8 * words[len(words) // 2]] if len(words) > 1 else []
        for stop in itertools.takewhile(lambda stop: stop < len(new), stops):  # noqa: B023
            torn = (size if old else stop), new[:stop] + old[stop:]
            yield Image(after.files | {name: torn}, before.notes, f"just before {after.line}")
