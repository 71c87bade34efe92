"""`open_graph`, and the link that carries its tensors."""

import signal

import numpy as np
import psutil
import pytest

from edge_harness import BadInput, WorkerError, open_graph

from ..support.commands import eventually
from ..support.graphs import write_graph

X = np.arange(1 << 16, dtype=np.float32)


@pytest.fixture
def negation():
    graph = write_graph("neg.onnx", "(float[] x) => (float[] y) { y = Neg(x) }")
    return lambda **settings: open_graph(graph, {"x": X}, route="ort-cpu", **settings)


async def test_tensors_share_a_buffer_that_no_crash_can_leave_behind(negation):
    async with negation() as session:
        first, into = session.run(), {"y": np.zeros_like(X)}
        session.run({"x": X + 1}, out=into)
        larger = np.tile(X, 3)[::-1]  # This one does not fit in the buffer.
        assert np.array_equal(session.run({"x": larger})["y"], -larger)
        assert (session.link.transport, session.link.buffer.exists()) == ("shared memory", False)
        assert session.link.buffer.match("edge-harness-*.buffer")  # As faults/conftest.py assumes.

    assert np.array_equal(first["y"], -X)
    assert np.array_equal(into["y"], -X - 1)
    assert not session.link.buffer.exists()
    with pytest.raises(WorkerError, match="closed"):
        session.run()


async def test_a_bad_run_is_refused_and_the_session_goes_on(negation):
    async with negation() as session:
        for inputs, out in [({"x": [1.0]}, None), ({"x": np.array(["a"])}, None), (None, {})]:
            with pytest.raises(BadInput):
                session.run(inputs, out)
        with pytest.raises(WorkerError, match="data type"):
            session.run({"x": X.astype(np.int32)})
        assert np.array_equal(session.run()["y"], -X)


@pytest.mark.parametrize("fault", ["cannot_map", "maps_a_copy"])
async def test_a_mapping_that_is_not_coherent_gives_way_to_the_socket(inject, negation, fault):
    inject(fault)
    async with negation() as session:
        assert session.link.transport == "socket"
        assert np.array_equal(session.run()["y"], -X)
    assert not session.link.buffer.exists()


@pytest.mark.parametrize(("name", "said"), [("SIGKILL", "signal 9"), ("SIGSTOP", "--call-timeout")])
async def test_a_worker_that_dies_or_hangs_in_a_run_is_named(negation, name, said):
    async with negation(call_timeout=3, close_timeout=0.1) as session:
        worker = psutil.Process(session.link.worker.pid)
        worker.send_signal(getattr(signal, name))
        if name == "SIGSTOP":  # Until one thread takes the signal, the others go on answering.
            assert eventually(lambda: worker.status() == psutil.STATUS_STOPPED, within_s=30)
        with pytest.raises(WorkerError, match=said):
            session.run()
    assert not session.link.buffer.exists()
