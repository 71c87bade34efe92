"""Fake servers in processes of their own, so that the OS counts their CPU time and memory."""

import json
import subprocess
import sys
from contextlib import contextmanager

from .commands import ROOT

# A proxy with a name that the harness does not know. Like many, it is expensive for each token.
_PROXY = """
import asyncio, sys, time

async def pipe(reader, writer):
    while data := await reader.read(1 << 16):
        until = time.process_time() + 0.005
        while time.process_time() < until:
            pass
        writer.write(data)
    writer.close()

async def forward(reader, writer):
    upstream = await asyncio.open_connection("127.0.0.1", int(sys.argv[1]))
    await asyncio.gather(pipe(reader, upstream[1]), pipe(upstream[0], writer))

async def main():
    server = await asyncio.start_server(forward, "127.0.0.1", 0)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


def server_process(**traits):
    """Run a FakeServer with these fields, and yield its address."""
    return _serving("-m", "tests.support.fake_server", json.dumps(traits))


def proxy_process(port):
    return _serving("-c", _PROXY, str(port))


@contextmanager
def _serving(*arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, text=True, **pipes) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()
