"""The negative controls of a pipeline's criteria."""

from pathlib import Path

import pytest

from edge_harness.tasks.pipeline.running import request
from edge_harness.tasks.pipeline.running.model import Pipeline

from ..support.commands import harness
from ..support.fake_server import FakeServer
from ..support.pipelines import talker, write_pipeline
from ..support.task_models import write_colour_graph, write_pictures
from ..support.voices import voice

__all__ = ["talker", "voice"]


def check(file, criteria, *options):
    return harness("accept", "--pipeline", file, "--only", criteria, *options).records


def failure(file, criterion, *options):
    record = check(file, criterion, *options)[criterion]
    assert record["outcome"] == "failed", record["reason"]
    return record["reason"]


def test_a_cut_off_or_silent_stage_fails_prompts(talker):
    reason = failure(talker(think="too_few_tokens", speak="is_silent"), "prompts")

    assert 'Stage "think" was cut off after 20 of 128 tokens' in reason
    assert 'Stage "speak" gave only silence' in reason


def test_a_model_that_a_full_queue_does_not_pause_fails_prompts(talker):
    reason = failure(talker(think="never_pauses,slow", max_tokens=16), "prompts")

    assert 'Stage "think" generated' in reason
    assert "while its queue was full" in reason


def test_a_queue_without_a_bound_fails_prompts(tiny_model, monkeypatch):
    monkeypatch.setattr(request, "QUEUE_PIECES", 10_000)

    assert "pieces that nobody read" in failure(write_pipeline(think=tiny_model), "prompts")


@pytest.mark.parametrize(
    ("faults", "timeout", "reason"),
    [
        ("keeps_generating,hides_the_request,slow", 1, "still generates tokens"),
        ("ignores_cancel,slow", 1, 'Stage "think": it did not stop within --cancel-timeout'),
        ("wrong_after_cancel,slow", 30, "gave another answer to the next request"),
    ],
)
def test_a_bad_cancel_fails(tiny_model, inject, faults, timeout, reason):
    inject(*faults.split(","))
    file = write_pipeline(think=tiny_model)

    assert reason in failure(file, "cancellation", "--cancel-timeout", timeout, "--max-samples", 2)


def test_stages_that_outlive_a_dead_stage_fail_cancellation(tiny_model, monkeypatch):
    def without_shutting_down(self, stages, sample, shut_down, at_length):
        original(self, stages, sample, Pipeline([]).close, at_length)

    original = request.PipelineRequest.__init__
    monkeypatch.setattr(request.PipelineRequest, "__init__", without_shutting_down)
    file = write_pipeline(first=tiny_model, second=tiny_model)
    reason = failure(file, "cancellation", "--max-samples", 1, "--cancel-timeout", 30)

    assert 'After stage "second" was killed' in reason
    assert "processes went on running" in reason


@pytest.mark.parametrize(
    ("fault", "outcome", "reason"),
    [
        ("no_metrics", "skipped", 'Stage "think": Only a server\'s metrics or its CPU time'),
        ("keeps_generating", "failed", 'Stage "think" went on after a cancel'),
    ],
)
def test_a_server_must_be_seen_to_stop(fault, outcome, reason):
    with FakeServer(tok_s=200, first_token_s=0, faults={fault}) as server:
        file = write_pipeline(think={"url": server.url, "max-tokens": 8})
        records = check(file, "cancellation,memory", "--max-samples", 1, "--cancel-timeout", 3)

    assert records["cancellation"]["outcome"] == outcome
    assert reason in records["cancellation"]["reason"]
    assert records["memory"]["reason"] == "not applicable"


def test_parity_and_placement_name_the_faulty_stage(talker):
    records = check(
        talker(think="wrong_token,matmuls_elsewhere", max_model_len=256), "parity,placement"
    )

    assert 'The plain runtime differs on stage "think"' in records["parity"]["reason"]
    assert 'Too little of the decoder of stage "think"' in records["placement"]["reason"]
    assert {records[it]["outcome"] for it in ("parity", "placement")} == {"failed"}


def test_parity_checks_a_stage_on_the_input_that_it_got(talker):
    """The voice is wrong only for a word that none of its own samples has."""
    file = Path(talker(speak="is_too_quiet_for_zzz", max_model_len=256))
    file.write_text(file.read_text() + '\nprompt = "zzz {input}"')
    reason = failure(file, "parity")

    assert 'in stage "speak"' in reason
    assert "audio: 20.0 dB" in reason


def test_a_joint_peak_over_the_joint_budget_fails(tiny_model, inject):
    inject("memory_spike")
    Path("edge-harness.toml").write_text("routes.plain.base = 'ort-cpu'\nmax-model-len = 512")
    file = write_pipeline(first={"model": tiny_model, "route": "plain"}, second=tiny_model)
    reason = failure(file, "memory", "--max-samples", 1)

    assert "The peak is over the budget" in reason
    assert 'because of stage "second".' in reason


def test_a_first_stage_that_loses_accuracy_fails(voice, tmp_path):
    look = {
        "model": write_colour_graph(tmp_path / "new", order=(2, 1, 0)),
        "reference": write_colour_graph(tmp_path / "source"),
    }
    file = write_pipeline(look=look, speak={"model": voice, "prompt": "I see {input}."})
    data = write_pictures(tmp_path / "data", 30)
    records = check(file, "prompts,accuracy", "--data", data, "--threads", 1)

    assert (records["prompts"]["outcome"], records["accuracy"]["outcome"]) == ("passed", "failed")
    assert records["prompts"]["evidence"]["requests"][0]["outputs"]["look"] == "red"
