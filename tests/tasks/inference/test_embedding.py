"""Feature extraction on a tiny BERT, and files of texts."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from edge_harness import BadInput, open_graph
from edge_harness.models.files import Folder
from edge_harness.routes.resolve import ResolvedRoute
from edge_harness.tasks.embedding.cosine import CosineGrader
from edge_harness.tasks.embedding.options import embedding_options
from edge_harness.tasks.inference.data import TextLines

from ...support import graphs
from ...support.commands import harness
from ...support.task_models import write_json, write_texts


def test_a_checkpoint_passes_on_texts_of_any_length(encoder):
    data = write_texts(Path("texts.txt"), 60)
    data.write_text(data.read_text() + "\n" + "z " * 5000)
    ran = harness("accept", "--model", encoder, "--data", data)

    assert ran.json["verdicts"] == {"ort-cpu": "PASS"}, ran.stderr
    metrics = {name: it["values"] for name, it in ran.records["accuracy"]["metrics"].items()}
    assert metrics == {"cosine": [pytest.approx(1)], "recall_at_10": [pytest.approx(1, abs=0.01)]}


def test_a_static_device_gets_padded_buckets_and_the_same_answers(encoder, monkeypatch):
    monkeypatch.setattr(ResolvedRoute, "needs_static_shapes", True)
    ran = harness("accept", "--model", encoder, "--only", "parity,placement")

    assert ran.status == 0, ran.stderr
    parts = ran.records["placement"]["evidence"]["parts"]
    assert parts.keys() == {f"the model at 1x{tokens}" for tokens in (32, 128, 160)}


def test_a_model_with_attention_can_be_quantised(encoder):
    data = ("--data", write_texts(Path("texts.txt"), 100), "--only", "parity,accuracy")
    ran = harness("accept", "--model", encoder, "--dtype", "a16w8", *data)

    assert ran.status == 0, ran.stderr
    assert 0.99 < ran.records["accuracy"]["evidence"]["score"] < 1 - 1e-6


@pytest.mark.parametrize(("family", "tokens"), [("bert", 514), ("roberta", 512)])
def test_a_text_is_cut_to_the_positions_that_the_model_has(family, tokens):
    folder = write_json(
        Path("model"), config={"model_type": family, "max_position_embeddings": 514}
    )

    assert embedding_options(Folder(folder), None)["max_tokens"] == tokens


def test_a_module_that_would_be_left_out_is_refused(encoder):
    model = shutil.copytree(encoder, Path("dense"))
    write_json(model, modules=[{"type": "sentence_transformers.models.Dense"}])
    ran = harness("plan", "--model", model, "--route", "ort-cpu")

    assert (ran.status, "has a Dense module" in ran.json["refusals"][0]["message"]) == (2, True)


@pytest.mark.parametrize(("broken", "cosine"), [(np.nan, 0), (0, 0), (-1, -1)])
async def test_a_vector_without_the_right_direction_scores_nothing(broken, cosine):
    expected = {"embedding": np.float32([3, 4])}
    grade = await CosineGrader().grade(
        None, {"embedding": expected["embedding"] * broken}, expected
    )

    assert grade.score == pytest.approx(cosine)


async def test_recall_is_the_share_of_neighbours_that_stay():
    grader, random = CosineGrader(), np.random.default_rng(0)
    for ours, theirs in random.normal(size=(101, 2, 16)):
        await grader.grade(None, {"embedding": ours}, {"embedding": theirs})

    assert grader.metrics()["recall_at_10"][0] == pytest.approx(10 / 100, abs=0.04)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_texts_are_read_as_editors_save_them(encoding):
    Path("texts.txt").write_bytes("one\r\n\r\n  déjà vu \rthree".encode(encoding))
    data = TextLines(Path("texts.txt"))

    names = [sample.name for sample in data.select(range(len(data)))]
    assert names == ["line 1: one", "line 3: déjà vu", "line 4: three"]


@pytest.mark.parametrize(
    ("content", "said"),
    [(b"\n \n", "empty"), (b"d\xe9j\xe0", "UTF-8"), (b"a" * 2**20, "Line 1")],
    ids=["empty", "latin-1", "long"],
)
def test_an_unusable_file_of_texts_is_refused(content, said):
    Path("texts.txt").write_bytes(content)
    with pytest.raises(BadInput, match=said):
        TextLines(Path("texts.txt"))


def test_calibration_and_scoring_share_no_sample_and_the_subset_is_seeded():
    data = TextLines(write_texts(Path("texts.txt"), 100))
    calibration, scored = data.split(32, None)

    assert sorted(calibration + scored) == list(range(100))
    assert data.split(32, 10) == data.split(32, 10) != (calibration, scored[:10])
    assert {*data.split(32, 10)[1]} < {*scored}


@pytest.mark.parametrize("batch", ["batch", "?"])
async def test_open_graph_takes_another_shape_at_each_run(batch):
    first = {"t0": np.ones((1, 16), np.float32)}
    async with open_graph(graphs.dense(batch=batch), first, route="ort-cpu") as graph:
        for rows in (3, 5000, 1):
            outputs = graph.run({"t0": first["t0"].repeat(rows, 0)})
            assert outputs["t4"] == pytest.approx(graph.outputs["t4"].repeat(rows, 0), abs=1e-5)
