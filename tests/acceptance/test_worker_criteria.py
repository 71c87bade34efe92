"""The negative controls: each criterion, run as users run it, catches a faulty backend."""

import re
import shlex
from dataclasses import replace

import pytest

from edge_harness.client.process import WorkerProcess
from edge_harness.errors import Refusal
from edge_harness.planning.ledger import LEDGER, Reservation
from edge_harness.planning.plan import Plan
from edge_harness.routes.interpreters.interpreter import Interpreter
from edge_harness.routes.registry import installed_routes
from edge_harness.tasks.text.situations import Situation
from edge_harness.tasks.text.task import TextCase
from edge_harness.worker.wire.device import Device, Inspection

from ..support.commands import harness
from ..support.models import edit_json, write_checkpoint

FAILURES = [
    ("startup", "crashes_in_load", 2, "exited with status 7"),
    ("prompts", "too_few_tokens", 3, "Fewer than 128 tokens"),
    ("prompts", "nan_logits", 3, "logits contain nan"),
    ("prompts", "crashes_in_decode", 3, "exited with status 7"),
    ("cancellation", "slow,late_event", 3, "arrived after the cancel"),
    ("cancellation", "slow,ignores_cancel", 3, "within --cancel-timeout"),
    ("cancellation", "slow,keeps_generating", 3, "still held its slot"),
    ("cancellation", "slow,keeps_generating,hides_the_request", 3, "kept generating"),
    ("cancellation", "slow,keeps_the_slot", 3, "still held its slot"),
    ("cancellation", "slow,keeps_the_cache", 3, "25.0% of the KV cache"),
    ("cancellation", "slow,keeps_computing_after_cancel", 3, "With no request left"),
    ("cancellation", "slow,raises_in_cancel", 3, "ZeroDivisionError"),
    ("cancellation", "slow,cancels_the_neighbour", 3, "harmed another request"),
    ("cancellation", "slow,broken_after_cancel", 3, "next request did not work"),
    ("cancellation", "slow,wrong_beside_another_request", 3, "alone: the request beside"),
    ("cancellation", "slow,wrong_after_cancel", 3, "alone: the next one"),
    ("parity", "wrong_token", 3, "short-chat at token 5"),
    ("placement", "matmuls_elsewhere", 3, "under --min-placement"),
    ("memory", "memory_spike", 3, "over the budget"),
    ("memory", "has_a_child", 3, "over the budget"),
]


@pytest.mark.parametrize(("criterion", "faults", "status", "reason"), FAILURES)
def test_a_fault_fails_its_criterion(inject, tiny_model, criterion, faults, status, reason):
    inject(faults)
    ran = harness("accept", "--model", tiny_model, "--only", criterion, "--cancel-timeout", 1)

    assert ran.records[criterion]["outcome"] == "failed"
    assert reason in ran.records[criterion]["reason"]
    assert (ran.json["verdicts"], ran.status) == ({"ort-cpu": "FAIL"}, status)


@pytest.mark.parametrize(
    ("fault", "situations"),
    [
        ("", set()),
        ("wrong_beside_another_request", {"concurrent", "slow_consumer", "beside_cancel"}),
        ("wrong_after_cancel", {"after_cancel", "concurrent", "slow_consumer", "prefill_chunk"}),
        ("wrong_in_the_cancelled_slot", {"concurrent"}),
        ("wrong_in_the_running_request_after_cancel", {"beside_cancel"}),
        ("wrong_past_2400", {"end_of_context"}),
        ("wrong_after_a_pause", {"slow_consumer"}),
        ("wrong_after_a_kill", {"after_restart", "end_of_context"}),
        ("wrong_after_a_one_token_chunk", {"prefill_chunk"}),
    ],
)
def test_parity_finds_tokens_that_are_wrong_in_one_situation(inject, tiny_model, fault, situations):
    # With a chunk for each token, the neighbour is still running when its first token arrives.
    inject("slow", "chunk_for_each_token", fault)
    context = 2500 if "2400" in fault else 512
    ran = harness("parity", "--model", tiny_model, "--max-tokens", 4, "--max-model-len", context)

    evidence = ran.records["parity"]["evidence"]
    assert {each["first_divergence"] for each in evidence["path"]} == {None}
    assert situations == {
        name
        for name, seen in evidence["situations"].items()
        if any(each["first_divergence"] is not None for each in seen["path"])
    }
    assert ran.json["verdicts"] == {"ort-cpu": "FAIL" if fault else "INCOMPLETE"}
    assert not evidence["not_exercised"]


def test_parity_fails_when_a_request_after_a_cancel_is_cut_short(inject, tiny_model):
    inject("slow", "broken_after_cancel")
    ran = harness("parity", "--model", tiny_model, "--max-tokens", 4, "--max-model-len", 512)
    assert "Too few tokens: after_cancel" in ran.records["parity"]["reason"]
    assert ran.records["parity"]["outcome"] == "failed"


def test_a_full_run_compares_the_tokens_of_the_other_criteria_with_the_source(
    inject, tiny_model, tiny_checkpoint, monkeypatch
):
    """A backend that batches gets no help from the plain runtime, so only the bounds can fail."""
    monkeypatch.setattr(installed_routes()["ort-cpu"].backend, "batches_requests", True)
    inject("slow", "wrong_past_2400", "wrong_in_the_running_request_after_cancel")
    ran = harness("accept", "--model", tiny_model, "--reference", tiny_checkpoint)

    assert {name for name, it in ran.records.items() if it["outcome"] != "passed"} == {
        "parity",
        "acceptance",
    }
    parity = ran.records["parity"]
    assert parity["evidence"]["reference"]["top_choice"] == 1
    assert re.findall(r"float32 in (\w+)", parity["reason"]) == ["beside_cancel", "end_of_context"]
    assert (ran.json["verdicts"], ran.status) == ({"ort-cpu": "FAIL"}, 3)


def test_the_long_prompt_is_cut_to_the_models_limit_but_not_to_the_users(model_copy):
    edit_json(model_copy / "genai_config.json", lambda it: it["model"].update(context_length=1024))
    ran = harness("accept", "--model", model_copy, "--only", "prompts")
    evidence = ran.records["prompts"]["evidence"]
    assert (ran.status, evidence["shortened"]) == (0, {"long-chat": 1024 - 128})
    assert [each["completion_tokens"] for each in evidence["requests"]] == [128] * 12

    ran = harness("accept", "--model", model_copy, "--only", "prompts", "--max-model-len", 1000)
    assert ran.records["prompts"]["outcome"] == "skipped"
    assert "long-chat. Raise --max-model-len to 1024." in ran.records["prompts"]["reason"]


UNVERIFIED = [
    ("placement", "no_placement_evidence", [], "no profile"),
    ("memory", "no_memory_report", [], "could not report"),
    ("memory", "one_token", [], "filled only to"),
    ("prompts", "", ["--max-tokens", 127], "--max-tokens"),
    ("prompts", "", ["--max-model-len", 1024], "--max-model-len"),
    ("cancellation", "", ["--max-model-len", 32], "--max-model-len"),
    ("parity", "", [], "--reference"),
]


@pytest.mark.parametrize(("criterion", "faults", "options", "reason"), UNVERIFIED)
def test_what_was_not_observed_never_passes(inject, tiny_model, criterion, faults, options, reason):
    inject(faults)
    ran = harness("accept", "--model", tiny_model, "--only", criterion, *options)

    assert ran.records[criterion]["outcome"] == "skipped"
    assert reason in ran.records[criterion]["reason"]
    assert (ran.json["verdicts"], ran.status) == ({"ort-cpu": "INCOMPLETE"}, 3)
    if criterion == "placement":
        assert ran.records[criterion]["evidence"]["fraction"] is None


def test_the_same_worker_without_a_fault_passes(inject, tiny_model, tiny_checkpoint):
    inject("slow")
    ran = harness("accept", "--model", tiny_model, "--reference", tiny_checkpoint)

    assert (ran.json["verdicts"], ran.status) == ({"ort-cpu": "PASS"}, 0)
    evidence = {name: record["evidence"] for name, record in ran.records.items()}
    assert evidence["startup"]["plan"]["admitted"]
    assert evidence["startup"]["masked_plan"]["admitted"]
    requests = evidence["prompts"]["requests"]
    assert [request["completion_tokens"] for request in requests] == [128] * 12
    assert max(request["prompt_tokens"] for request in requests) > 2000
    assert all(request["ttft_s"] > 0 and request["decode_tok_s"] > 0 for request in requests)
    assert evidence["cancellation"]["delivered_tokens"] == 8
    assert evidence["parity"]["reference"]["tokens"] == 12 * 128
    situations = evidence["parity"]["situations"]
    assert situations.keys() == set(Situation) - {"sliding_window", "rope_switch"}
    assert all(0 < it["tokens"] == it["reference"]["tokens"] for it in situations.values())
    assert evidence["cancellation"]["changed_requests"] == []
    assert evidence["memory"]["context_tokens"] == 4096
    assert evidence["placement"]["basis"] == "compute"
    assert 0 < evidence["memory"]["peak_bytes"] <= evidence["memory"]["budget_bytes"]
    assert ran.records["acceptance"]["environment"]["versions"]["runtime"]["onnxruntime"]


@pytest.mark.parametrize("slots", [1, 2])
def test_cancellation_passes_whether_the_neighbour_waits_or_runs(inject, tiny_model, slots):
    inject("slow")
    only = ("--only", "cancellation")
    ran = harness("accept", "--model", tiny_model, *only, "--max-num-seqs", slots)
    assert ran.status == 0


def test_a_wrong_export_fails_parity_though_the_plain_runtime_agrees(tiny_model, tmp_path):
    source = write_checkpoint(tmp_path / "source", rope_theta=1000.0)
    ran = harness("parity", "--model", tiny_model, "--reference", source, "--max-tokens", 16)

    parity = ran.records["parity"]
    assert [each["first_divergence"] for each in parity["evidence"]["path"]] == [None] * 12
    assert "Out of bounds" in parity["reason"]
    assert (parity["outcome"], ran.status) == ("failed", 3)
    (command,) = parity["evidence"]["diagnose"]
    assert "The device agrees with the CPU" in harness(*shlex.split(command)[1:]).stderr


def test_a_reference_that_does_not_fit_is_unverified(tiny_model, tiny_checkpoint):
    limited = ("--memory-limit", "500MiB", "--max-tokens", 4)
    ran = harness("parity", "--model", tiny_model, "--reference", tiny_checkpoint, *limited)

    assert ran.records["parity"]["outcome"] == "skipped"
    assert "budget_exceeds_device" in ran.records["parity"]["reason"]
    assert "--reference" in ran.records["parity"]["reason"]


def test_a_refused_plan_fails_startup_and_keeps_its_budget(tiny_model):
    ran = harness("accept", "--model", tiny_model, "--memory-limit", "10MiB")

    plan = ran.records["startup"]["evidence"]["plan"]
    assert plan["refusals"][0]["code"] == "budget_exceeds_device"
    assert plan["budget"]["peak_bytes"] > 10 << 20
    assert "passed" not in {record["outcome"] for record in ran.records.values()}
    assert (ran.json["verdicts"], ran.status) == ({"ort-cpu": "FAIL"}, 2)


def reason_for(criterion, model, *options, outcome="failed"):
    ran = harness("accept", "--model", model, "--only", criterion, "--max-model-len", 64, *options)
    assert (ran.records[criterion]["outcome"], ran.status) == (outcome, 3)
    return ran.records[criterion]["reason"]


@pytest.fixture
def own_ledger(monkeypatch):
    monkeypatch.setattr(LEDGER, "reservations", set())


def test_a_worker_not_seen_to_exit_keeps_its_reservation(tiny_model, own_ledger, monkeypatch):
    really_end = WorkerProcess.end

    async def end_unseen(*arguments, **keywords):
        return not await really_end(*arguments, **keywords)

    monkeypatch.setattr(WorkerProcess, "end", end_unseen)
    assert "not seen to exit" in reason_for("memory", tiny_model)
    assert LEDGER.reservations


def test_a_reservation_that_is_not_returned_fails_memory(tiny_model, own_ledger, monkeypatch):
    monkeypatch.setattr(Reservation, "release", lambda _: None)
    assert "still reserved" in reason_for("memory", tiny_model)


def test_a_gpu_without_a_figure_of_its_own_leaves_memory_unverified(tiny_model, monkeypatch):
    posing = replace(installed_routes()["ort-cpu"], devices={"gpu_integrated": None})
    monkeypatch.setitem(installed_routes(), "ort-cpu", posing)
    monkeypatch.setattr(Interpreter, "inspect", lambda *_: Inspection([Device("gpu_integrated")]))
    assert "not the GPU's own" in reason_for("memory", tiny_model, outcome="skipped")


@pytest.mark.parametrize(
    ("refusals", "reason"),
    [
        ((), "has no answer"),
        ((Refusal("", "No.", "Ask again."),), "has no code"),
        ((Refusal("no_runnable_device", "No.", ""),), "has no remedy"),
    ],
)
def test_a_vague_masked_plan_fails_startup(tiny_model, monkeypatch, refusals, reason):
    monkeypatch.setattr(TextCase, "plan_without", lambda trial, _: Plan(trial.route, refusals))
    assert reason in reason_for("startup", tiny_model)


def test_a_probe_that_is_wrong_or_does_not_run_fails(
    inject, tiny_model, tiny_checkpoint, monkeypatch
):
    monkeypatch.setitem(
        installed_routes(),
        "ort-cpu",
        replace(installed_routes()["ort-cpu"], devices={"cpu": "fp32"}),
    )
    source = ("--reference", tiny_checkpoint, "--max-tokens", 64)
    inject("nan_outputs")
    assert "out of bounds against its own file" in reason_for("parity", tiny_model, *source)
    inject("refuses_graphs")
    assert "The probe's mlp did not run" in reason_for("placement", tiny_model, *source)


@pytest.fixture
def probe_alone(monkeypatch):
    """As on an NPU without a vendor's folder."""
    route = replace(installed_routes()["ort-cpu"], devices={"cpu": "fp32"}, export_target=None)
    monkeypatch.setitem(installed_routes(), "ort-cpu", route)


@pytest.mark.usefixtures("probe_alone")
def test_the_probe_is_cut_from_the_model_and_not_from_its_reference(tiny_checkpoint, tmp_path):
    broken = write_checkpoint(tmp_path / "broken", rope_theta=1000.0)
    source = ("--reference", tiny_checkpoint)
    assert "out of bounds against the source" in reason_for("parity", broken, *source)
    assert harness("parity", "--model", "./absent", *source).status == 2


def test_what_a_criterion_left_out_is_said(tiny_model, monkeypatch):
    monkeypatch.setitem(
        installed_routes(),
        "ort-cpu",
        replace(installed_routes()["ort-cpu"], devices={"cpu": "fp32"}),
    )
    short = ("--max-model-len", 512, "--max-tokens", 4)
    ran = harness("accept", "--model", tiny_model, "--only", "placement,parity", *short)
    assert "No probe can be cut" in ran.records["placement"]["evidence"]["summary"]
    assert "long-chat" in ran.records["parity"]["evidence"]["left_out"]


@pytest.mark.parametrize("reference", ["./no/such/folder", "."])
def test_a_mistyped_reference_is_bad_input_and_no_verdict(tiny_model, reference):
    ran = harness("accept", "--model", tiny_model, "--reference", reference)
    assert (ran.status, ran.json["error"]["code"]) == (2, "bad_input")
    assert "--reference" in ran.json["error"]["message"]
