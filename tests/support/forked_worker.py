"""A worker script that has fork_server.py run the real script, and exits with the same status."""

import json
import os
import runpy
import socket
import sys
from pathlib import Path

SERVER_VARIABLE = "EDGE_TEST_FORK_SERVER"


def run_real_script():
    script = Path(__file__).parents[2] / "edge_harness/worker/__main__.py"
    sys.path[0] = str(script.parent)
    runpy.run_path(str(script), run_name="__main__")


def is_like_the_server(python):
    """Return False if the test gave this worker its own interpreter, packages or disk limit."""
    if python != sys.executable:
        return False
    import resource

    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    are_checkouts = all(Path(path, "edge_harness").is_dir() for path in paths)
    return are_checkouts and resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY


def run_in_a_fork(address):
    cores = [*os.sched_getaffinity(0)]
    request = {"folder": str(Path.cwd()), "cores": cores, "environment": {**os.environ}}
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps(request).encode() + b"\n")
        status = int(server.makefile().read())
    if status < 0:
        os.kill(os.getpid(), -status)
    sys.exit(status)


if __name__ == "__main__":
    address, python = json.loads(os.environ.get(SERVER_VARIABLE, "[null, null]"))
    if is_like_the_server(python):
        run_in_a_fork(address)
    else:
        run_real_script()
