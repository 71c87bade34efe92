"""A pipeline's file, and its plan. Nothing here starts a model."""

import json
import re
from pathlib import Path

import pytest

from edge_harness.client.worker import Worker
from edge_harness.planning.ledger import LEDGER
from edge_harness.tasks.pipeline.planning import add_up

from ...support.commands import harness
from ...support.pipelines import FILE, write_pipeline
from ...support.speech_models import write_voice, write_whisper

STAGE = '[[stages]]\nname = "a"\nmodel = "m"\n'


@pytest.fixture(autouse=True)
def nothing_loads(monkeypatch):
    monkeypatch.setattr(Worker, "start", lambda *_: pytest.fail("A worker was started."))


@pytest.fixture
def stages(tiny_model, tmp_path):
    listen, speak = write_whisper(tmp_path / "whisper"), write_voice(tmp_path / "voices")
    return {"listen": listen, "think": {"model": tiny_model}, "speak": speak}


def plan(*options):
    return harness("plan", "--pipeline", FILE, "--threads", 1, *options)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no stages"),
        ("[stages]\nname = 'a'", "Start each stage with the line [[stages]]"),
        ("[[stages]\n", "Cannot use the pipeline"),
        ("threads = 1\n" + STAGE, '"threads" is outside the stages'),
        (STAGE * 2, 'two stages named "a"'),
        (STAGE * 17, "The limit is 16"),
        (STAGE.replace('"a"', '"a.b"'), "stage 1 needs a name"),
        ('[[stages]]\nname = "a"', "needs a model"),
        (STAGE + "max_tokens = 3", 'Did you mean "max-tokens"?'),
        (STAGE + "threads = 0", '"threads" in stage "a" must be a whole number'),
        (STAGE + "memory-limit = '1GB'", "applies to the whole run"),
        (STAGE + "prompt = 'Say {text}'", "must be a text with {input}"),
        (STAGE + "route = 'ort-cpi'", 'Stage "a": There is no route "ort-cpi"'),
        (STAGE + "route = 'all'", "one route and one model"),
    ],
)
def test_a_wrong_file_is_explained(text, words):
    Path(FILE).write_text(text)
    ran = plan()

    assert (ran.status, ran.json["error"]["code"]) == (2, "bad_input")
    assert words in ran.stderr


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("accept --pipeline chain.toml --model m", "--model cannot be combined with a pipeline"),
        ("accept --pipeline absent.toml", "the file cannot be read"),
        ("accept --model m --task pipeline", "Give its file as --pipeline"),
        ("ab --a think.threads=1", "STAGE.SETTING needs --pipeline"),
        ("ab --pipeline chain.toml --a thing.threads=1", 'Did you mean "think"?'),
        ("ab --pipeline chain.toml --a think.thread=1", 'Did you mean "threads"?'),
        ("ab --pipeline chain.toml --a python=python", "as in STAGE.python=VALUE"),
        ("run --pipeline chain.toml --input absent.wav", 'Stage "listen": Cannot use absent.wav'),
        ("run --pipeline chain.toml --input a.wav --output a.txt", "Cannot save audio as a.txt"),
    ],
)
def test_a_wrong_command_is_explained(stages, command, words):
    write_pipeline(**stages)
    ran = harness(*command.split())

    assert ran.status == 2
    assert words in ran.stderr


def test_a_file_from_a_windows_editor_finds_its_models_beside_it(stages, monkeypatch):
    text = '[[stages]]\r\n\r\nname = "speak"\r\nmodel = "voices/tiny.onnx"\r\n'
    (file := Path(FILE).absolute()).write_bytes(text.encode("utf-16"))
    monkeypatch.chdir(stages["listen"])

    assert harness("plan", "--pipeline", file).json["stages"][0]["task"] == "text-to-speech"


def test_a_stage_overrides_the_options_and_those_override_the_profile(tiny_model):
    Path("edge-harness.toml").write_text(
        f"pipeline = '{FILE}'\nmax-model-len = 300\nthreads = 3\ntask = 'graph'"
    )
    write_pipeline(own={"model": tiny_model, "threads": 1}, shared=tiny_model)
    planned = harness("plan", "--threads", 2).json["stages"]

    assert [(it["threads"], it["max_model_len"]) for it in planned] == [(1, 300), (2, 300)]
    assert "stages" not in harness("plan", "--model", tiny_model).json


def test_the_total_is_the_sum_of_the_stages(stages):
    write_pipeline(**stages)
    planned = plan().json

    assert [(it["name"], it["route"], it["device"]) for it in planned["stages"]] == [
        (name, "ort-cpu", "cpu") for name in stages
    ]
    (pool,) = planned["pools"]
    assert pool["needed_bytes"] == sum(it["budget"]["peak_bytes"] for it in planned["stages"])


def test_each_pool_counts_only_what_is_taken_from_it():
    """An NPU under Windows, a discrete GPU and a CPU, from WSL. WSL's RAM is Windows' RAM too."""
    needs = [{"windows_ram": 1}, {"vram:0": 20, "host_ram": 300}, {"host_ram": 4000}]

    assert add_up(needs) == {"windows_ram": 4301, "vram:0": 20, "host_ram": 4300}


@pytest.mark.parametrize("command", [["plan"], ["run", "--input", "a.wav"], ["accept"]])
def test_stages_that_fit_one_by_one_but_not_together_are_refused(stages, command):
    write_pipeline(**stages)
    sizes = [it["budget"]["peak_bytes"] for it in plan().json["stages"]]
    limit = ("--threads", 1, "--memory-limit", max(sizes))
    largest = harness("plan", "--model", stages["speak"], *limit)
    ran = harness(*command, "--pipeline", FILE, *limit)

    assert largest.json["budget"]["peak_bytes"] == max(sizes)
    assert (largest.status, ran.status) == (0, 2)
    assert 'budget_exceeds_device: Stage "speak": it needs' in ran.stderr
    assert "or raise --memory-limit" in ran.stderr
    assert not LEDGER.reservations


def test_what_a_refusal_suggests_does_fit(stages):
    write_pipeline(**stages)
    limit = ("--memory-limit", plan().json["pools"][0]["needed_bytes"] - (1 << 20))
    (refusal,) = plan(*limit).json["refusals"]
    context = re.fullmatch(r'In stage "think", set max-model-len = (\d+)\.', refusal["remedy"])[1]

    for more, status in ((0, 0), (1, 2)):
        stages["think"]["max-model-len"] = int(context) + more
        write_pipeline(**stages)
        assert plan(*limit).status == status


@pytest.mark.parametrize("command", ["plan", "accept", "bench"])
def test_a_stage_that_cannot_take_the_output_before_it_is_refused(stages, command):
    write_pipeline(think=stages["think"], listen=stages["listen"])
    ran = harness(command, "--pipeline", FILE)

    assert ran.status == 2
    assert 'Stage "listen": it takes audio, but stage "think" gives text.' in ran.stderr


def test_a_missing_model_is_not_called_a_mismatch(stages):
    write_pipeline(speak=stages["speak"], listen="./absent")
    (refusal,) = plan().json["refusals"]

    assert refusal["code"] != "stage_mismatch"
    assert refusal["message"].startswith('Stage "listen": ')


def test_a_missing_route_names_its_stage(stages, monkeypatch):
    monkeypatch.setenv("EDGE_HARNESS_PYTHON_ORT_OPENVINO", "absent-python")
    write_pipeline(think=stages["think"], speak={"model": stages["speak"], "route": "ort-openvino"})
    ran = harness("accept", "--pipeline", FILE)

    assert (ran.status, ran.json["verdicts"]) == (2, {"pipeline": "NOT RUN"})
    assert 'Stage "speak": ort-openvino: ' in ran.stderr


def test_a_discrete_gpu_on_another_host_has_its_own_pool(tiny_checkpoint):
    devices = [
        {"kind": "gpu_discrete", "name": "GPU", "pool": "vram:0", "runnable": True},
        {"kind": "cpu", "name": "CPU", "pool": "host_ram", "runnable": True},
    ]
    pools = [
        {"name": it["pool"], "total_bytes": 64 << 30, "available_bytes": 60 << 30} for it in devices
    ]
    Path("host.json").write_text(json.dumps({"devices": devices, "pools": pools}))
    routes = {"first": "torch-cuda", "second": "torch-cpu"}
    write_pipeline(**{name: {"model": tiny_checkpoint, "route": it} for name, it in routes.items()})
    ran = plan("--hardware", "host.json")

    assert ran.status == 0, ran.stderr
    gpu, cpu = (it["budget"] for it in ran.json["stages"])
    assert {it["name"]: it["needed_bytes"] for it in ran.json["pools"]} == {
        "vram:0": gpu["peak_bytes"],
        "host_ram": gpu["host_bytes"] + cpu["peak_bytes"],
    }
