"""What importing loads, and that an installed copy works away from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import ray

import raybuffer as rb

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def loaded_by(code):
    report = "import sys; print(*{name.split('.')[0] for name in sys.modules})"
    return set(run(sys.executable, "-c", f"{textwrap.dedent(code)}\n{report}").split())


def test_importing_the_package_loads_nothing_heavy():
    assert not {"ray", "torch", "numba", "ml_dtypes"} & loaded_by("import raybuffer")


def test_a_buffer_and_a_local_kind_need_no_ray():
    loaded = loaded_by("""
        import raybuffer as rb, raybuffer.kinds
        buffer = rb.Buffer(rb.Spec(4))
        buffer.store({"x": [1.0]})
        assert buffer.sample(2)["x"].tolist() == [1, 1]
    """)
    assert "torch" in loaded and "ray" not in loaded


def test_a_cpu_shard_never_imports_torch(pooled, tmp_path):
    replay = pooled(rb.Spec(4))
    replay.store({"x": [1.0]})
    ray.get([replay.sample(1), replay.ids(), replay.save(tmp_path)])
    mapped = Path(f"/proc/{ray.get(replay.stats()).shards[0].pid}/maps").read_text()
    assert "llvmlite" in mapped and "libtorch" not in mapped


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    path = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "raybuffer", path / "raybuffer", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, path)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *command, cwd=path)
    return path


def install(source, target):
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", target, source)
    files = [path for path in (target / "raybuffer").rglob("*") if path.suffix != ".pyc"]
    return {path.relative_to(target): path.read_bytes() for path in files if path.is_file()}


def test_a_wheel_and_a_git_url_install_the_same_package_which_serves(repository, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, repository)
    from_wheel = install(next(tmp_path.glob("*.whl")), tmp_path / "wheel")
    assert Path("raybuffer/py.typed") in from_wheel
    assert install(f"git+{repository.as_uri()}", tmp_path / "git") == from_wheel

    code = """
        import ray, raybuffer as rb
        with rb.serve(rb.Spec(8)) as replay:
            replay.store({"x": [7]})
            print(rb.__file__, ray.get(replay.sample(1))["x"].item())
    """
    # With -S, no .pth file can lead back to the checkout.
    path = os.pathsep.join([str(tmp_path / "wheel"), *site.getsitepackages()])
    settings = os.environ | {"PYTHONPATH": path, "RAY_ADDRESS": "local"}
    output = run(sys.executable, "-S", "-c", textwrap.dedent(code), cwd=tmp_path, env=settings)
    assert f"{tmp_path / 'wheel/raybuffer/__init__.py'} 7" in output
