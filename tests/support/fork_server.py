"""A process that imports PyTorch and transformers once, and forks the workers that need them.

The import takes most of the time of a tiny model's reference or export. The harness starts
forked_worker.py, which asks this server for a fork. The fork then runs the real worker script.
"""

import gc
import json
import os
import select
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

from . import forked_worker

ROOT = Path(__file__).parents[2]


@contextmanager
def serving():
    """Run a server for this process and its children, unless a parent process already runs one."""
    from edge_harness.routes.interpreters.interpreter import WORKER_VARIABLES

    if sys.platform != "linux" or forked_worker.SERVER_VARIABLE in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        with subprocess.Popen(
            [sys.executable, "-m", __name__, str(listener.fileno())],
            cwd=ROOT,
            env=os.environ | WORKER_VARIABLES,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        ) as starter:
            listener.close()
            starter.wait()
            os.environ[forked_worker.SERVER_VARIABLE] = json.dumps([address, sys.executable])
            try:
                yield
            finally:
                del os.environ[forked_worker.SERVER_VARIABLE]


def import_runtimes():
    """Import without computing anything, because a fork would lose PyTorch's threads."""
    gc.disable()
    with suppress(ImportError):  # The worker reports a missing package.
        import transformers.models.auto.tokenization_auto
        import transformers.models.llama.modeling_llama  # noqa: F401
    gc.freeze()
    gc.enable()


def run_worker(connection):
    """Run a worker in the place of the connected launcher, and send it the exit status."""
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    request = json.loads(connection.makefile().readline())
    if worker := os.fork():
        connection.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
        return
    connection.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["folder"])
    os.sched_setaffinity(0, request["cores"])
    os.environ.clear()
    os.environ.update(request["environment"])
    forked_worker.run_real_script()


def serve(listener):
    """Serve until standard input closes. Import nothing heavy before the first request."""
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        import_runtimes()
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    listener.close()
                    run_worker(connection)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


# The fork takes the server out of pytest's process tree, where tests look for leftover workers.
if __name__ == "__main__" and os.fork() == 0:
    serve(socket.socket(fileno=int(sys.argv.pop())))
    os._exit(0)
