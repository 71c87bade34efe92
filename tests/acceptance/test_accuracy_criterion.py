"""The negative controls of the accuracy criterion. Each compares two small ONNX classifiers."""

import shlex

import pytest

from ..support.commands import harness
from ..support.task_models import write_colour_graph, write_pictures


@pytest.fixture
def accuracy(tmp_path):
    def check(pictures, order=(0, 1, 2)):
        model = write_colour_graph(tmp_path / "new", order)
        reference = write_colour_graph(tmp_path / "source")
        options = ("--reference", reference, "--data", write_pictures(tmp_path / "data", pictures))
        ran = harness("accept", "--model", model, *options, "--only", "accuracy")
        return ran.status, ran.records["accuracy"]

    return check


def test_swapped_channels_fail_and_the_changed_pictures_are_listed(accuracy):
    status, record = accuracy(30, order=(2, 1, 0))

    assert (status, record["outcome"]) == (3, "failed")
    assert record["metrics"]["top1_accuracy"]["values"] == [pytest.approx(1 / 3)]
    seen = record["evidence"]
    assert seen["changed_count"] == len(seen["changed"]) == 20
    first = {"name": "blue/0002.png", "label": "blue", "answer": "red", "reference": "blue"}
    assert seen["changed"][0].items() >= first.items()
    (command,) = seen["diagnose"]
    found = harness(*shlex.split(command)[1:])
    assert (found.status, found.json["samples"], len(found.json["faults"])) == (3, 6, 1)


def test_a_few_equal_answers_prove_nothing(accuracy):
    status, record = accuracy(30)

    assert (status, record["outcome"]) == (3, "skipped")
    assert "About 355 more samples would decide" in record["reason"]
    assert record["metrics"]["top1_accuracy"]["values"] == [1]


def test_that_many_more_samples_do_decide(accuracy):
    status, record = accuracy(30 + 355)

    assert (status, record["outcome"]) == (0, "passed")
