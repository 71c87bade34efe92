"""Fake signals and real load for the gate to detect."""

import json
import subprocess
import sys
import urllib.request
from contextlib import contextmanager

from edge_harness.gate.signals.signal import Signal

QUICK = ("--poll", "0.02", "--confirm", "2", "--window-timeout", "30")


class Scripted(Signal):
    """A signal that returns the entries of `script`, then `otherwise`. Exceptions are raised."""

    def __init__(self, *script, otherwise=None, **traits):
        self.script, self.otherwise, self.samples = list(script), otherwise, 0
        vars(self).update(traits)

    def sample(self):
        self.samples += 1
        busy = self.script.pop(0) if self.script else self.otherwise
        if isinstance(busy, Exception):
            raise busy
        return [busy] if busy else []


@contextmanager
def busy_loop():
    """Run a busy child process. Only a gate in another process counts the child as other load."""
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as process:
        try:
            yield process
        finally:
            process.kill()


def ask_as_another_client(url, tokens, model="fake-model", stream=True):
    """Send a request as another client, and return the open response.

    Reading the response finishes the request. Closing the response abandons the request.
    """
    body = {"model": model, "prompt": "Once upon a", "max_tokens": tokens, "ignore_eos": True}
    request = urllib.request.Request(
        f"{url}/v1/completions",
        json.dumps({**body, "stream": stream}).encode(),
        {"Content-Type": "application/json"},
    )
    no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return no_proxy.open(request, timeout=120)
