"""Users' own ONNX classifiers, with another ONNX file as the reference."""

from pathlib import Path

import numpy as np
import pytest

from edge_harness.routes.resolve import resolve_named
from edge_harness.routes.table import load_config
from edge_harness.tasks.inference.counterparts import counterparts
from edge_harness.tasks.task import case_on
from edge_harness.tasks.vision.task import ImageClassification

from ...support.commands import harness
from ...support.graphs import write_graph
from ...support.task_models import PREPROCESSING, write_colour_graph, write_json, write_pictures

TASK = ("--task", "image-classification")
MEANS = "means = ReduceMean<keepdims = 0>(image, axes)"
WEIGHTS = {"axes": np.int64([2, 3]), "step": np.float32(1 / 127), "zero": np.int8(0)}


def write_own(folder, outputs, body, head=None, image="float"):
    text = f"({image}[1,3,32,32] image) => ({outputs}) {{ {body} }}"
    head = np.eye(3, dtype=np.float32) if head is None else head
    return write_graph(write_colour_graph(Path(folder)), text, WEIGHTS | {"head": head})


def write_quantised(folder, head, outputs="float[1,3] p", ending="p = Softmax(scores)"):
    body = f"{MEANS} w = DequantizeLinear(head, step, zero) scores = MatMul(means, w) {ending}"
    return write_own(folder, outputs, body, np.int8(127 * head))


def accept(model, reference, *options):
    return harness("accept", "--model", model, "--reference", reference, *TASK, *options)


def case_of(model, **settings):
    config = load_config({"model": [str(model)], **settings})
    return case_on(resolve_named(config, "ort-cpu"))


@pytest.fixture
def reference():
    return write_colour_graph(Path("reference"))


def test_an_onnx_reference_keeps_its_own_preprocessing(reference):
    model, data = write_colour_graph(Path("own")), write_pictures(Path("data"), 12, labelled=False)
    write_json(model.parent, preprocessor_config=PREPROCESSING | {"image_mean": [-2, 0.5, 0.5]})
    (data / "labels.xlsx").touch()
    ran = accept(model, reference, "--data", data, "--only", "accuracy")

    assert ran.records["accuracy"]["outcome"] == "failed"
    assert "labels.xlsx is not read" in ran.stderr
    assert harness("report", "--output", "report.md").status == 0
    assert "| 0001.png | green | red | 1 → 0 |" in Path("report.md").read_text("utf-8")


def test_a_graph_without_configs_takes_those_beside_its_reference(reference):
    model = write_colour_graph(Path("own")).rename("bare.onnx")

    assert harness("plan", "--model", model, "--reference", reference, *TASK).json["admitted"]


def test_a_graph_may_give_an_index_and_then_probabilities(reference):
    body = f"{MEANS} index = ArgMax<axis = 1, keepdims = 0>(means) p = Softmax(means)"
    model = write_own("own", "int64[1] index, float[1,3] p", body)
    ran = accept(model, reference, "--only", "parity")

    assert ran.status == 0, ran.stderr


@pytest.mark.parametrize(("error", "ok"), [(0, True), (1, False)])
def test_a_confident_softmax_does_not_hide_a_wrong_logit(error, ok):
    logits, odds = np.float32([20, 2, 1]), np.exp(np.float32([20, 2, 1 + error]))
    answers = {"logits": odds / odds.sum()}, {"logits": logits}

    assert [it.ok for it in ImageClassification().check_answer(*answers, 70)] == [ok]


@pytest.mark.parametrize(("order", "outcome"), [([0, 1, 2], "passed"), ([2, 1, 0], "skipped")])
def test_a_quantised_output_that_the_source_lacks_is_checked_too(reference, order, outcome):
    ran = accept(write_quantised("own", np.eye(3)[order]), reference, "--only", "parity")

    assert ran.records["parity"]["outcome"] == outcome, ran.stderr
    assert ran.records["parity"]["evidence"]["unmatched"] == ["p"]


def test_outputs_are_matched_by_their_rank_and_not_by_their_place(reference):
    ending = "pooled = ReduceMean<keepdims = 0>(scores)"
    model = write_quantised("own", np.eye(3), "float pooled, float[1,3] tokens", ending)
    outputs = {"pooled": np.float32(0), "index": np.int64([[0]]), "tokens": np.ones((1, 3))}

    assert counterparts(reference, model, outputs) == {"scores": "tokens"}


@pytest.mark.parametrize(
    ("head", "said"), [(np.ones((3, 1)), "one score"), (np.full((3, 3), np.nan), "gives NaN")]
)
def test_a_reference_without_a_top_class_decides_nothing(head, said):
    body = f"{MEANS} scores = MatMul(means, head)"
    model = write_own("own", f"float[1,{head.shape[1]}] scores", body, np.float32(head))
    data = write_pictures(Path("data"), 40, labelled=False)
    record = accept(model, model, "--data", data, "--only", "accuracy").records["accuracy"]

    assert (record["outcome"], said in record["reason"]) == ("skipped", True)


def test_pixels_are_never_cut_to_integers():
    body = "x = Cast<to = 1>(image) scores = ReduceMean<keepdims = 0>(x, axes)"
    ran = harness("accept", "--model", write_own("own", "float[1,3] scores", body, image="uint8"))

    assert ran.status == 2
    assert "the input image is uint8" in ran.stderr


def test_every_precision_is_timed_on_the_same_samples(reference):
    data = write_pictures(Path("data"), 80)
    a, b = (case_of(reference, data=str(data), dtype=it) for it in ("float32", "a8w8"))

    assert b.loader.split[0]
    assert a.loader.fingerprint == b.loader.fingerprint
    np.testing.assert_equal(a.timed_samples, b.timed_samples)


def test_unreadable_files_at_regular_places_do_not_hide_the_others(reference):
    data = write_pictures(Path("data"), 16, labelled=False)
    for path in [*data.iterdir()]:
        path.with_suffix(".heic").touch()  # A phone saves both.

    assert len(case_of(reference, data=str(data)).timed_samples) == 16
