"""Usage: stand_ins.py DIRECTORY PROGRAM [ARGUMENT...]. As much of SSH and SLURM as launchers use.

A host cannot enter another's namespaces. So each runs a daemon, with a socket in DIRECTORY, which
runs commands on the caller's standard streams.
"""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path


def daemon(name, ip):
    os.chdir(DIRECTORY)  # a socket's whole path might be too long
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(name)
    listener.listen()
    os.symlink(name, ip)
    print("up", flush=True)
    while True:
        threading.Thread(target=_obey, args=[listener.accept()[0]]).start()


def _obey(caller):
    message, streams, _, _ = socket.recv_fds(caller, 1 << 20, 3)
    request = json.loads(message) | dict(zip(["stdin", "stdout", "stderr"], streams, strict=True))
    process = subprocess.Popen(**{"cwd": Path.home()} | request, start_new_session=True)
    for stream in streams:
        os.close(stream)

    def pass_signals_on():
        while number := caller.recv(1):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number[0])

    threading.Thread(target=pass_signals_on).start()
    caller.send(bytes([process.wait() % 256]))


def _run_on(host, **request):
    os.chdir(DIRECTORY)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        line.connect(host)
        socket.send_fds(line, [json.dumps(request).encode()], [0, 1, 2])
        # As srun does.
        signal.signal(signal.SIGUSR1, lambda *_: line.send(bytes([signal.SIGUSR1])))
        signal.signal(signal.SIGTERM, lambda *_: line.send(bytes([signal.SIGKILL])))
        return line.recv(1)[0]


def srun(*arguments):
    start = next(i for i, each in enumerate(arguments) if not each.startswith("--"))
    host = dict(each.split("=") for each in arguments[:start])["--nodelist"]
    return _run_on(host, args=arguments[start:], env=dict(os.environ), cwd=os.getcwd())


def scontrol(*arguments):
    assert arguments == ("show", "hostnames", "nodes[1-2]")
    print("alpha\nbeta")


def ssh(*arguments):
    """Lets in only the key in DIRECTORY/authorized."""
    key = Path(arguments[arguments.index("-i") + 1]).expanduser() if "-i" in arguments else None
    if key is None or key.read_text() != (DIRECTORY / "authorized").read_text():
        return "Permission denied (publickey)."
    at = next(i for i, each in enumerate(arguments) if "@" in each)
    return _run_on(arguments[at].split("@")[1], args=["bash", "-c", " ".join(arguments[at + 1 :])])


def rsync(*arguments):
    """The hosts share a disk, so the receiver copies."""
    source, (login, target) = arguments[-2], arguments[-1].split(":")
    source = os.path.abspath(source) + "/." * source.endswith("/")
    options = shlex.split(arguments[arguments.index("--rsh") + 1])[1:]
    return ssh(*options, login, "cp", "-a", shlex.quote(source), target)


if __name__ == "__main__":
    DIRECTORY = Path(sys.argv[1])
    sys.exit(globals()[sys.argv[2]](*sys.argv[3:]))
