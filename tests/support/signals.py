"""Load for the gate to find."""

import json
import subprocess
import sys
import urllib.request
from contextlib import contextmanager

from edge_harness.gate.signals.signal import Signal

QUICK = ("--poll", "0.02", "--confirm", "2", "--window-timeout", "30")


class Scripted(Signal):
    """Each sample is the next entry of `script`, and then `otherwise`. It raises an error."""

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
    """It is this process's child, so it is foreign only to a gate in another."""
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as process:
        try:
            yield process
        finally:
            process.kill()


def ask_as_a_stranger(url, tokens, model="fake-model", stream=True):
    """The open response. Reading it finishes the request, and closing it abandons it."""
    body = {"model": model, "prompt": "Once upon a", "max_tokens": tokens, "ignore_eos": True}
    request = urllib.request.Request(
        f"{url}/v1/completions",
        json.dumps({**body, "stream": stream}).encode(),
        {"Content-Type": "application/json"},
    )
    no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return no_proxy.open(request, timeout=120)
