import pytest
from click.testing import CliRunner

from raybuffer.cli import commands


@pytest.fixture
def run(monkeypatch):
    """Runs the command in this process. What would print a traceback fails the test."""
    monkeypatch.delenv("RAY_ADDRESS", raising=False)

    def run(*arguments, status=0):
        runner = CliRunner()
        runner.mix_stderr = False  # as it always is from click 8.2
        result = runner.invoke(commands, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.stdout + result.stderr
        assert "Traceback" not in result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def config(tmp_path):
    def config(text, name="replay.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return config
