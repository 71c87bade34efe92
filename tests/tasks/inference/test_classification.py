"""Image classification through the commands, on a tiny ResNet and on users' own graphs."""

import json
import shutil
from pathlib import Path

import pytest

from ...support.commands import harness, read_history, run_pytest
from ...support.task_models import (
    CLASSIFIER,
    PREPROCESSING,
    picture_of,
    write_colour_graph,
    write_json,
    write_pictures,
)

CRITERIA = ("startup", "parity", "placement", "memory", "accuracy")


def outcomes(ran):
    return {name: ran.records[name]["outcome"] for name in CRITERIA if name in ran.records}


def test_a_checkpoint_passes_every_criterion(classifier):
    data = write_pictures(Path("data"), 60, labelled=False)
    (data / "broken.jpg").write_text("not a picture")
    ran = harness("accept", "--model", classifier, "--data", data)

    assert outcomes(ran) == dict.fromkeys(CRITERIA, "passed"), ran.stderr
    (case,) = ran.json["cases"]
    assert (ran.status, case["task"], case["dtype"]) == (0, "image-classification", "float32")
    assert {it["params"]["task"] for it in read_history()} == {"image-classification"}
    assert ran.records["accuracy"]["metrics"].keys() == {"top1_agreement"}
    assert "1 unreadable, and left out: broken.jpg" in ran.stderr


def test_pytorch_runs_the_checkpoint_and_accuracy_needs_data(classifier):
    ran = harness("accept", "--model", classifier, "--route", "torch-cpu")

    assert (ran.status, outcomes(ran)) == (0, dict.fromkeys(CRITERIA[:4], "passed")), ran.stderr


def test_quantisation_leaves_its_samples_out_of_the_score(classifier):
    data = ("--data", write_pictures(Path("data"), 80), "--min-accuracy", 0.9)
    for path in Path("data").glob("*/*9.png"):
        path.write_text("not a picture")
    only = ("--only", "parity,accuracy")
    ran = harness("accept", "--model", classifier, "--dtype", "a8w8", *data, *only)

    assert ran.status == 0, ran.stderr
    seen = ran.records["accuracy"]["evidence"]
    assert (seen["calibration_samples"], seen["samples"], seen["unreadable_count"]) == (29, 43, 8)
    assert "which is rounding" in ran.records["parity"]["evidence"]["summary"]


def test_the_reference_keeps_its_own_preprocessing(classifier):
    model = shutil.copytree(classifier, Path("copy"))
    write_json(model, preprocessor_config=PREPROCESSING | {"image_mean": [-2, 0.5, 0.5]})
    data = ("--data", write_pictures(Path("data"), 60), "--max-samples", 20)
    only = ("--only", "parity,accuracy")
    ran = harness("accept", "--model", model, "--reference", classifier, *data, *only)

    assert outcomes(ran) == {"parity": "failed", "accuracy": "failed"}
    assert ran.records["accuracy"]["evidence"]["samples"] == 20


@pytest.mark.parametrize("said", ["as --reference", "The reference did not run"])
def test_an_onnx_file_without_a_working_source_is_unverified(classifier, said):
    model = write_colour_graph(Path("own"))
    if "did not run" in said:
        shutil.copy(classifier / "model.safetensors", "own")
        write_json(Path("own"), config=CLASSIFIER | {"depths": [2]})
    data = ("--data", write_pictures(Path("data"), 3), "--only", "parity,accuracy")
    ran = harness("accept", "--model", model, *data)

    assert (ran.status, outcomes(ran)) == (3, {"parity": "skipped", "accuracy": "skipped"})
    assert said in ran.records["accuracy"]["reason"]


def test_run_feeds_a_graph_with_a_fixed_batch_and_the_channels_last():
    picture_of("blue").save("sky.webp")
    model = write_colour_graph(Path("own"), layout="4,32,32,3")
    ran = harness("run", "--model", model, "--input", "sky.webp")

    assert (ran.status, ran.json["answer"]["label"]) == (0, "blue")


def test_the_benchmark_is_recorded_and_a_limit_can_fail_it():
    limits = ("--limit", "latency_s.p95<1000", "--limit", "samples_s>1e9")
    ran = harness("bench", "--model", write_colour_graph(Path("own")), "--runs", 5, *limits)

    record = ran.records["inference"]
    assert (ran.status, [it["ok"] for it in record["evidence"]["limits"]]) == (3, [True, False])
    counts = {name: len(it["values"]) for name, it in record["metrics"].items()}
    assert counts == {"latency_s": 5, "samples_s": 5, "model_s": 5}


def test_ab_times_both_models_and_compares_their_answers():
    a, b = write_colour_graph(Path("a")), write_colour_graph(Path("b"), order=(2, 1, 0))
    ran = harness("ab", "--a", f"model={a}", "--b", f"model={b}", "--max-time", 0.5)

    assert {it["metric"] for it in ran.json["comparisons"]} == {"latency_s", "samples_s"}
    assert ran.json["outputs"]["agree"] is False


def test_edge_model_takes_a_path_an_image_or_an_array():
    picture_of("green").save("leaf.png")
    Path("test_own.py").write_text("""
import numpy, PIL.Image, pytest
from edge_harness import BadInput

async def test_leaf(edge_model):
    image = PIL.Image.open("leaf.png")
    for picture in ("leaf.png", image, numpy.asarray(image)):
        assert (await edge_model(picture)).label == "green"
    with pytest.raises(BadInput, match="no such file"):
        await edge_model("gone.png")
""")
    ran = run_pytest(f"--edge-model={write_colour_graph(Path('own'))}")

    assert ran.status == 0, ran.stdout
    assert read_history()[0]["outcome"] == "passed"


def test_plan_gives_a_budget_and_refuses_what_does_not_fit(classifier):
    planned = harness("plan", "--model", classifier).json
    small = harness("plan", "--model", classifier, "--dtype", "a8w8").json

    assert (planned["admitted"], planned["task"]) == (True, "image-classification")
    assert small["budget"]["weights_bytes"] == planned["budget"]["weights_bytes"] // 4 > 0
    limit = ("--memory-limit", planned["budget"]["peak_bytes"] - 1)
    refused = harness("plan", "--model", classifier, "--route", "ort-cpu", *limit)
    assert (refused.status, refused.json["refusals"][0]["code"]) == (2, "budget_exceeds_device")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--task", "image-clasification"], 'Did you mean "image-classification"?'),
        (["--data", "nowhere"], "is not a folder"),
        (["--data", "."], "has no samples"),
        (["--only", "accuracy"], "Give them as --data"),
        (["--dtype", "int4"], "a8w8 or a16w8"),
        (["--limit", "top_1>0.5"], "top1_accuracy"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(classifier, options, said):
    ran = harness("accept", "--model", classifier, *options)

    assert ran.status == 2
    assert said in ran.stderr


def test_data_is_never_dropped_for_a_graph_of_unknown_task():
    model = write_colour_graph(Path("own"))
    Path("own/config.json").write_text(json.dumps({}))
    ran = harness("accept", "--model", model, "--data", "own")

    assert (ran.status, "the task of" in ran.json["error"]["message"]) == (2, True)
