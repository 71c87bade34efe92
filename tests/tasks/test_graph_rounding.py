"""Graphs from ONNX Runtime's quantiser: rounding passes, and saturation and damage do not."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_static

from edge_harness.models.graphs.graph_file import GraphFile
from edge_harness.models.graphs.options import GraphOptions
from edge_harness.tasks.graph import place as placing
from edge_harness.tasks.graph.expected import Expected, with_scores
from edge_harness.tasks.graph.rounding import RoundingBounds, check_rounded, run_unrounded

from ..support.commands import harness
from ..support.graphs import dense, place, write_graph

RANDOM = np.random.default_rng(0)
A, B = np.float32(RANDOM.normal(0, 0.2, (2, 32, 32)))
X = np.float32(RANDOM.normal(size=(256, 32)))
VALUES = ("float[256,32]", "y = MatMul(h, b)")
LABELS = ("int64[256]", "s = MatMul(h, b) y = ArgMax<axis = 1, keepdims = 0>(s)")
TOP = ("int64[256,3]", "s = MatMul(h, b) v, y = TopK(s, k)")
MASK = ("bool[256,32]", "s = MatMul(h, b) y = Greater(s, limit)")
DECISIONS = pytest.mark.parametrize("head", [LABELS, TOP, MASK], ids=["ArgMax", "TopK", "mask"])


def mlp(path, head, clip=None, a=A, b=B):
    activation = "Clip(m, low, high)" if clip else "Relu(m)"
    body = f"m = MatMul(x, a) h = {activation} {head[1]}"
    low, high = np.float32(clip or (0, 0))
    weights = {"a": a, "b": b, "low": low, "high": high, "k": np.int64([3]), "limit": np.float32(1)}
    return write_graph(path, f"(float[256,32] x) => ({head[0]} y) {{ {body} }}", weights)


def run(graph):
    session = onnxruntime.InferenceSession(graph.read().SerializeToString())
    names = [it.name for it in session.get_outputs()]
    return dict(zip(names, session.run(None, {"x": X}), strict=True))


async def check(head, clip=None, calibration=1.0, device=lambda y: y, **changes):
    """Quantise the MLP with `changes`, and check it against the unchanged float graph."""
    batches = iter([{"x": X * np.float32(calibration)}, None])
    source = mlp("source.onnx", head, **{"clip": changes.pop("own_clip", clip), **changes})
    quantize_static(source, "int8.onnx", SimpleNamespace(get_next=lambda: next(batches)))
    paths = ("int8.onnx", mlp("float.onnx", head, clip))
    graph, reference = (GraphFile(Path(it), GraphOptions(), {"x": X}) for it in paths)
    cpu, expected = (Expected.of(it, run(with_scores(it))) for it in (graph, reference))

    async def run_variant(variant):
        return [Expected.of(graph, run(variant))]

    (unrounded,) = await run_unrounded(graph, reference, run_variant)
    seen = {"y": device(cpu.outputs["y"])}
    return check_rounded(seen, cpu, unrounded, expected, RoundingBounds(70, 10, 35))[0]


def noisy(share):
    return lambda y: y + share * y.std() * np.random.default_rng(1).normal(size=y.shape)


@pytest.mark.parametrize(
    ("device", "ok"),
    [(noisy(0.02), True), (noisy(0.25), None), (lambda y: y * 0.75, None), (noisy(1), False)],
)
async def test_the_device_may_differ_only_by_about_the_files_own_loss(device, ok):
    assert (await check(VALUES, device=device)).ok is ok


@pytest.mark.parametrize("clip", [(0, 1), (-1, 1), (0, 6), (-0.5, 20)])
async def test_a_folded_clip_is_restored(clip):
    result = await check(VALUES, clip)
    assert (result.ok, result.unrounded_snr_db > 100) == (True, True), result


async def test_a_clip_with_other_bounds_is_damage():
    assert (await check(VALUES, (-1, 1), own_clip=(-2, 2))).ok is False


@DECISIONS
async def test_a_few_changed_decisions_pass_but_lost_ones_do_not(head):
    honest, lost = await check(head), await check(head, calibration=255)
    assert (honest.ok, honest.max_abs_error > 0, lost.ok) == (True, True, None), (honest, lost)
    assert (await check(head, device=lambda y: np.roll(y, 1, 0))).ok is False


@DECISIONS
async def test_decisions_of_rescaled_weights_are_not_damage(head):
    honest = await check(head, a=A * 2, b=B / 2)
    assert honest.ok is (None if head is MASK else True), honest
    assert (await check(head, a=A * 2, b=np.roll(B, 1, 0) / 2)).ok is False


@pytest.mark.parametrize("head", [VALUES, LABELS], ids=["values", "ArgMax"])
@pytest.mark.parametrize(("calibration", "ok"), [(0.15, None), (0.25, None), (0.9, True)])
async def test_saturation_is_not_rounding(head, calibration, ok):
    result = await check(head, calibration=calibration)
    assert (result.ok, "calibrate on inputs" in result.reason) == (ok, not ok), result


def test_place_checks_the_labels_of_a_quantised_graph():
    asyncio.run(check(LABELS, a=A * 2, b=B / 2))
    np.savez("x.npz", x=X)
    ran = place("int8.onnx", "--inputs", "x.npz", "--reference", "float.onnx")
    assert ran.status == 0, ran.json["outputs"]


@pytest.mark.parametrize("command", ["place", "accept"])
def test_a_graph_that_is_deleted_during_the_run_is_named(monkeypatch, command):
    graph, compare = dense(), placing.compare_samples

    def delete_and_compare(*arguments):
        Path(graph).unlink()
        return compare(*arguments)

    monkeypatch.setattr(placing, "compare_samples", delete_and_compare)
    ran = place(graph) if command == "place" else harness("accept", "--model", graph)
    assert ran.status == 2, ran.stdout
    assert "deleted or moved" in ran.stdout + ran.stderr
    assert "Traceback" not in ran.stdout + ran.stderr
