"""Classifiers on public data and on vendors' providers, and the example of a user's own task."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from edge_harness.tasks.task import installed_tasks
from tests.support.commands import ROOT, harness
from tests.support.task_models import write_classifier, write_pictures

BUILD_DETECTORS = """
import torch, transformers

torch.manual_seed(0)
sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
config = transformers.YolosConfig(
    image_size=[64, 64], num_detection_tokens=6, initializer_range=0.3, id2label={0: "a", 1: "b"},
    **sizes,
)
model = transformers.YolosForObjectDetection(config)
torch.nn.init.normal_(model.vit.embeddings.detection_tokens)
model.class_labels_classifier.layers[-1].bias.data[-1] = -9  # It always finds something.
processor = transformers.YolosImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 128})
for name in ("detector", "shifted"):
    model.save_pretrained(name)
    processor.save_pretrained(name)
    model.bbox_predictor.layers[-1].bias.data += 3
"""


def test_top1_accuracy_equals_a_plain_scripts(built):
    script = [
        sys.executable,
        Path(__file__).with_name("fashion.py"),
        built("fashion-mnist"),
        "1000",
    ]
    plain = float(subprocess.check_output(script))
    ran = harness("accept", "--model", "model", "--data", "data", "--only", "accuracy")

    assert ran.status == 0, ran.stderr
    assert ran.records["accuracy"]["metrics"]["top1_accuracy"]["values"] == [plain]
    assert ran.records["accuracy"]["evidence"]["reference_score"] == plain > 0.5


@pytest.mark.parametrize(
    ("route", "device", "dtype"), [("ort-qnn", "npu", "a16w8"), ("ort-openvino", "cpu", "float32")]
)
def test_a_classifier_passes_on_a_vendors_provider(set_up, route, device, dtype):
    set_up(route)
    model, data = write_classifier(Path("model")), write_pictures(Path("data"), 80, labelled=False)
    where = ("--route", route, "--device", device, "--allow-emulated")
    ran = harness("accept", "--model", model, "--data", data, *where)

    assert (ran.status, ran.json["cases"][0]["dtype"]) == (0, dtype), ran.stderr
    assert ran.records["placement"]["evidence"]["provider"] != "CPUExecutionProvider"


@pytest.fixture
def detection_task(tmp_path, monkeypatch):
    """Register the example's entry point, as installing it would."""
    example = ROOT / "examples" / "detection-task"
    groups = tomllib.loads((example / "pyproject.toml").read_text())["project"]["entry-points"]
    ((group, entries),) = groups.items()
    (info := tmp_path / "site" / "detection-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: detection")
    lines = [f"[{group}]", *map(" = ".join, entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.syspath_prepend(example)
    installed_tasks.cache_clear()
    yield
    installed_tasks.cache_clear()


def test_the_example_task_needs_no_change_to_the_harness(detection_task):
    subprocess.run([sys.executable, "-c", BUILD_DETECTORS], check=True)
    data = ("--data", write_pictures(Path("data"), 45, labelled=False))
    ran = harness("accept", "--model", "detector", *data)

    assert (ran.status, ran.json["cases"][0]["task"]) == (0, "object-detection"), ran.stderr
    assert ran.records["accuracy"]["metrics"]["box_f1"]["values"] == [1]
    shifted = ("--model", "shifted", "--reference", "detector", "--route", "torch-cpu")
    ran = harness("accept", *shifted, *data, "--only", "accuracy")
    assert ran.records["accuracy"]["outcome"] == "failed"
