"""Compiled kernels are cached on disk, and never outlive what they were compiled from."""

import os
import subprocess
import sys

CALLER = """
from raybuffer.core.native import kernel
from callee import OFFSET, inner

@kernel
def outer():
    return inner() + OFFSET

print(outer(), sum(outer.stats.cache_hits.values()))
"""
CALLEE = """
from raybuffer.core.native import kernel

OFFSET = {offset}

@kernel
def inner():
    return {value}
"""


def test_a_kernel_is_compiled_again_when_another_file_changes_it(tmp_path):
    (tmp_path / "caller.py").write_text(CALLER)
    settings = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}

    def result_and_hits(**callee):
        (tmp_path / "callee.py").write_text(CALLEE.format(**callee))
        command = [sys.executable, "-B", "-c", "import caller"]
        return subprocess.check_output(command, env=settings, text=True).split()

    assert result_and_hits(value=1, offset=10) == ["11", "0"]
    assert result_and_hits(value=1, offset=10) == ["11", "1"]
    assert result_and_hits(value=2, offset=10) == ["12", "0"]
