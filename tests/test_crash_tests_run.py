"""On Linux, no test in tests/faults can skip."""

import subprocess
import sys
from pathlib import Path

import pytest

CONFTEST = Path(__file__).parent / "faults" / "conftest.py"
PASSING = "def test_it(): pass"
SKIPPING = {
    "body": "def test_it(): pytest.skip('no memfd')",
    "mark": f"pytestmark = pytest.mark.skipif(True, reason='no memfd')\n{PASSING}",
    "fixture": "@pytest.fixture\ndef it(): pytest.skip('no memfd')\ndef test_it(it): pass",
    "module": f"pytest.importorskip('absent', reason='no memfd')\n{PASSING}",
    "xfail": "def test_it(): pytest.xfail('no memfd')",
}


@pytest.fixture
def run_on(tmp_path):
    """Runs a crash test that has this source, and another test, which skips."""

    def run(platform, source):
        (tmp_path / "faults").mkdir()
        pretend = f"\nsys = type('sys', (), {{'platform': {platform!r}}})\n"
        (tmp_path / "faults" / "conftest.py").write_text(CONFTEST.read_text() + pretend)
        (tmp_path / "faults" / "test_crash.py").write_text(f"import pytest\n{source}")
        (tmp_path / "test_other.py").write_text("import pytest\ndef test_it(): pytest.skip()")
        command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return result.returncode, result.stdout

    return run


@pytest.mark.parametrize("way", SKIPPING)
def test_a_crash_test_that_skips_on_linux_fails(run_on, way):
    status, printed = run_on("linux", SKIPPING[way])
    assert status == 1 and "must run and pass on Linux" in printed and "no memfd" in printed
    assert "1 skipped" in printed


@pytest.mark.parametrize(
    ("platform", "summary"), [("linux", "1 passed, 1 skipped"), ("darwin", "2 skipped")]
)
def test_only_the_platform_skips_a_crash_test(run_on, platform, summary):
    status, printed = run_on(platform, PASSING)
    assert status == 0 and summary in printed
