"""A backend from another package brings its own service and device lister, in a file."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from edge_harness import WorkerError
from edge_harness.client.worker import Worker
from edge_harness.config.settings import Settings
from edge_harness.planning.ledger import LEDGER
from edge_harness.routes.registry import installed_routes
from edge_harness.routes.resolve import resolve
from edge_harness.routes.route import ProviderSpec
from edge_harness.worker.wire.calls import Call, Generate, LoadCheckpoint
from edge_harness.worker.wire.evidence import Operator, Trace

BACKEND = """
import time
from edge_worker.service import queued
from edge_worker.text.service import TextService
from edge_worker.wire.calls import Generate, LoadCheckpoint
from edge_worker.wire.device import Device
from edge_worker.wire.evidence import Operator, Trace

class Own(TextService):
    @queued
    def load(self, call: LoadCheckpoint) -> Trace:
        return Trace([Operator("mm", call.provider.device.name, 60 // call.threads, call.dtype)])

    @queued
    def generate(self, call: Generate) -> list[int]:
        return ["not a token"]

def devices(request):
    return [Device("cpu", name=f"{request.provider.name} chip")]

def hangs(request):
    time.sleep(600)
"""


@dataclass
class Unknown(Call[None], op="serve"):
    """`serve` is a method of the service, but it is not offered."""


def own_route(lister="devices", quick=False, **settings):
    Path("own.py").write_text(BACKEND)
    provider = ProviderSpec("own", lister=lister and f"{Path.cwd()}/own.py:{lister}")
    return resolve(
        replace(installed_routes()["ort-cpu"], provider=provider), Settings(**settings), quick
    )


async def test_a_service_in_a_file_gets_typed_calls_and_its_replies_are_checked():
    route = own_route()
    load = LoadCheckpoint(route.provider_for_worker(), 2, 64, 8, 1, "folder", "float32")
    reservation = LEDGER.reserve("A test", {}, None)
    async with await Worker.start(route, f"{Path.cwd()}/own.py:Own", reservation) as worker:
        assert await worker.call(load) == Trace([Operator("mm", "own chip", 30, "float32")])
        with pytest.raises(WorkerError) as failed:
            await worker.call(replace(load, threads=0))
        with pytest.raises(WorkerError, match="has no operation 'serve'"):
            await worker.call(Unknown())
        with pytest.raises(WorkerError, match="broke the protocol in answer") as broke:
            await worker.call(Generate([1], 1))

    assert failed.value.detail.startswith('the worker failed at "load": ZeroDivisionError')
    assert str(failed.value) == f"ort-cpu: {failed.value.detail}"
    assert broke.value.detail is None


def test_a_provider_without_a_lister_has_just_the_cpu():
    route = own_route(lister=None)
    assert (route.available, str(route.device)) == (True, "cpu")


def test_a_problem_is_cached_but_a_timeout_is_not(monkeypatch):
    monkeypatch.setenv("EDGE_HARNESS_CACHE", str(Path("cache").absolute()))
    assert "did not answer" in own_route("hangs", quick=True, start_timeout=0.2).reason
    assert not list(Path("cache").glob("inspections/*"))
    assert "AttributeError" in own_route("absent", quick=True).reason
    assert list(Path("cache").glob("inspections/*"))
