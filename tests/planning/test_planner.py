import json
import shutil
from pathlib import Path

import pytest

from edge_harness import BadInput
from edge_harness.planning.planner import choose_plan
from edge_harness.routes.interpreters.interpreter import Interpreter
from edge_harness.routes.table import load_config
from edge_harness.worker.wire.device import Device, Inspection

from ..support.commands import harness, python
from ..support.models import CONFIG, edit_json, write_checkpoint

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def plan(model, **given):
    return choose_plan(load_config({"route": "ort-cpu", "model": model, **given}))


def refusal(model, **given):
    refused = plan(model, **given)
    assert not refused.admitted
    assert refused.refusals[-1].remedy
    return refused.refusals[-1]


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "model")


def test_a_checkpoint_is_costed_close_to_its_export(tiny_checkpoint, tiny_model):
    estimated, exported = plan(tiny_checkpoint).budget, plan(tiny_model).budget
    assert estimated.weights_bytes == pytest.approx(exported.weights_bytes, rel=0.05)
    assert estimated.kv_bytes == exported.kv_bytes == 4096 * 2 * 2 * 2 * 16 * 4


def test_the_remedy_is_the_longest_context_within_the_limit(tiny_model):
    tight = {"memory_limit": plan(tiny_model, max_model_len=1234).budget.peak_bytes}
    refused = refusal(tiny_model, **tight)
    assert (refused.code, refused.remedy) == ("budget_exceeds_device", "Pass --max-model-len 1234.")
    assert plan(tiny_model, max_model_len=1234, **tight).admitted


def test_an_export_that_would_not_fit_is_refused_before_it_starts(checkpoint):
    assert refusal(checkpoint, memory_limit="400MiB").message.startswith("Exporting")


def test_without_an_exporter_a_checkpoint_is_refused(checkpoint, monkeypatch):
    monkeypatch.setenv("EDGE_HARNESS_PYTHON_EXPORT", "absent")
    assert refusal(checkpoint).code == "no_exported_graph"


def test_shards_count_once_beside_a_consolidated_copy(checkpoint):
    whole = plan(checkpoint).budget.weights_bytes
    shutil.copy(checkpoint / "model.safetensors", checkpoint / "consolidated.safetensors")
    (checkpoint / "model.safetensors").rename(checkpoint / "part-1.safetensors")
    index = checkpoint / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys("ab", "part-1.safetensors")}))
    assert plan(checkpoint).budget.weights_bytes == whole

    edit_json(index, lambda it: it["weight_map"].update(c="part-2.safetensors"))
    assert "part-2.safetensors" in refusal(checkpoint).message


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{broken", "not valid JSON"),
        ("config.json", "[]", "not a JSON object"),
        ("config.json", json.dumps(CONFIG | {"hidden_size": "wide"}), "hidden_size"),
        ("model.safetensors", LFS_POINTER, "Git LFS pointer"),
        ("model.safetensors", "not weights at all", "not a safetensors file"),
    ],
    ids=range(6),
)
def test_a_broken_checkpoint_is_refused_by_file_and_has_no_budget(checkpoint, file, content, said):
    (checkpoint / file).unlink()
    if content:
        (checkpoint / file).write_text(content)
    refused = plan(checkpoint)

    assert (refused.refusals[0].code, refused.budget) == ("config_unreadable", None)
    assert file in refused.refusals[0].message
    assert said in refused.refusals[0].message


def test_weights_cut_short_are_refused(checkpoint, model_copy):
    for weights in (checkpoint / "model.safetensors", model_copy / "model.onnx.data"):
        weights.write_bytes(weights.read_bytes()[:-100])
        assert "truncated" in refusal(weights.parent).message


def test_a_config_saved_by_powershell_reads_like_a_clean_one(checkpoint):
    clean = plan(checkpoint).budget
    (checkpoint / "config.json").write_text(json.dumps(CONFIG, indent=2), "utf-16", newline="\r\n")
    assert plan(checkpoint).budget == clean


def test_formats_that_the_route_does_not_take(checkpoint, tiny_model, tmp_path):
    quantised = write_checkpoint(tmp_path / "awq", quantization_config={"quant_method": "awq"})
    pickled = write_checkpoint(tmp_path / "pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    refusals = [
        refusal(checkpoint, dtype="bfloat16"),
        refusal(tiny_model, dtype="int4"),
        refusal(quantised),
        refusal(pickled),
    ]
    assert {each.code for each in refusals} == {"weight_format_unsupported"}
    assert plan(pickled).budget.weights_bytes > 0


def test_a_graph_that_is_not_the_described_decoder(model_copy):
    config = model_copy / "genai_config.json"
    edit_json(config, lambda it: it["model"]["decoder"].update(num_hidden_layers=3))
    assert "lacks past_key_values.2.key" in refusal(model_copy).message


def test_a_masked_device_is_refused(tiny_model):
    assert refusal(tiny_model, mask="cpu").code == "no_runnable_device"


def test_a_context_beyond_the_models_is_bad_input(tiny_model):
    with pytest.raises(BadInput, match="4096 tokens at most"):
        plan(tiny_model, max_model_len=5000)


def test_without_a_route_accelerators_come_first_and_each_refusal_is_listed(
    tiny_model, monkeypatch
):
    def every_device(_, route, *__):
        return Inspection([Device(kind) for kind in route.devices])

    monkeypatch.setattr(Interpreter, "inspect", every_device)
    chosen = plan(tiny_model, route=None, mask="gpu_discrete,gpu_integrated,npu")
    devices = list(dict.fromkeys(each.device for each in chosen.refusals))
    assert (chosen.route.name, devices) == ("ort-cpu", ["gpu_discrete", "gpu_integrated", "npu"])


def test_a_plan_asks_a_runtime_once_and_a_run_asks_again(checkpoint, monkeypatch):
    def a_gpu(_, route, *__):
        asked.append(route.name)
        return Inspection([Device("gpu_discrete")])

    asked, config = [], load_config({"route": "torch-cuda", "model": checkpoint})
    monkeypatch.setattr(Interpreter, "inspect", a_gpu)
    counts = [choose_plan(config, to_run) and len(asked) for to_run in (False, False, True)]
    assert counts == [1, 1, 2]


def test_a_refused_plan_ends_with_its_own_reason_and_sums_up_the_others(checkpoint):
    ran = harness("plan", "--model", checkpoint, "--memory-limit=1MiB", "--mask=npu")

    skipped, *_, reason, answer = ran.stderr.splitlines()
    assert skipped.startswith("Skipped: no_runnable_device on ")
    assert "is masked" in str(ran.json["refusals"])
    assert "is masked" not in ran.stderr
    assert (reason.partition(":")[0], answer) == ("budget_exceeds_device", "ort-cpu: refused")


def test_a_plan_imports_no_runtime_and_a_checkpoints_not_even_onnx(checkpoint):
    code = "import sys; from edge_harness.cli.main import main; main(); print(*sys.modules)"
    ran = python("-c", code, "plan", "--model", checkpoint, "--digest-weights", "--json", "p.json")

    assert "ort-cpu: admitted on cpu:0" in ran.stdout
    assert not {"onnxruntime", "torch", "onnx", "huggingface_hub"} & set(ran.stdout.split())
    assert list(json.loads(Path("p.json").read_text())["weights_sha256"]) == ["model.safetensors"]
