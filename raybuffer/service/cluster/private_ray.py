"""Starting a Ray that listens on and contacts loopback only.

Left alone, a Ray head asks cloud metadata addresses where it runs, reports to a usage server even
with usage statistics off, and binds every interface.
"""

import atexit
import os
import shutil
import site
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants, services

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://none",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # without it, 127.0.0.1 becomes the outward address
}


def quiet_environment(home: str | Path) -> dict[str, str]:
    """The variables that keep a Ray head quiet. It prepares `home`, a scratch directory."""
    Path(home).mkdir(parents=True, exist_ok=True)
    # There is no switch for the metadata requests, but Ray skips them if this file exists.
    (Path(home) / "ray_bootstrap_config.yaml").write_text("{}\n")
    return _SETTINGS | {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}


def start(**arguments: Any) -> None:
    """Starts a private Ray and connects to it. The arguments are those of `ray.init`."""
    home = Path(tempfile.mkdtemp(prefix="raybuffer-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / ".ray").symlink_to(Path.home() / ".ray")  # where the cluster's token is
    start_api_server = services.start_api_server

    def start_quietly(*args: Any, **kwargs: Any) -> Any:
        """Only this process makes the requests, so the user's workers keep their own HOME."""
        with mock.patch.dict(os.environ, quiet_environment(home)):
            return start_api_server(*args, **kwargs)

    with mock.patch.object(services, "start_api_server", start_quietly):
        init_on_loopback(**{"address": "local", "include_dashboard": False} | arguments)


def init_on_loopback(**arguments: Any) -> None:
    """`ray.init`. A second driver of a private Ray needs it too, or it looks at another address."""
    arguments.setdefault("_node_ip_address", "127.0.0.1")
    before = {name: os.environ.get(name) for name in _SETTINGS}
    os.environ.update(_SETTINGS)
    try:
        with mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):  # read at Ray's import
            ray.init(**arguments)
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def join(or_start: bool) -> bool:
    """Connects to the Ray that `ray.init()` would find, if any. Else it may start a private one."""
    if ray.is_initialized():
        return True
    found = os.environ.get("RAY_ADDRESS") or services.find_bootstrap_address(None)
    if found and found != "local":
        ray.init(address="auto")
    elif or_start:
        start()
    return ray.is_initialized()
