"""Plans for GGUF models, on hosts that --hardware files describe."""

import json
from pathlib import Path

import pytest

from ...support.commands import harness, harness_process
from ...support.gguf_files import WIDTH, write_alphabet
from ...support.models import write_checkpoint
from ...support.stand_in_hub import REPO, serving_hub

MIB = 1 << 20


def host(vram_bytes=None):
    devices = [{"kind": "cpu", "name": "CPU", "pool": "host_ram", "id": "cpu:0", "cores": 2}]
    pools = {"host_ram": 8000 * MIB}
    if vram_bytes:
        gpu = {"kind": "gpu_discrete", "name": "RTX 4060", "vendor": "NVIDIA", "pool": "vram"}
        devices.append(gpu | {"id": "gpu_discrete:0"})
        pools["vram"] = vram_bytes
    described = {
        "devices": [each | {"runnable": True} for each in devices],
        "pools": [{"name": k, "total_bytes": v, "available_bytes": v} for k, v in pools.items()],
    }
    Path("host.json").write_text(json.dumps(described))
    return "--hardware=host.json"


def plan(model, *options, vram_bytes=None):
    return harness("plan", "--model", model, host(vram_bytes), *options)


def test_a_gguf_goes_to_llama_cpp_and_a_checkpoint_does_not(tmp_path):
    path, checkpoint = write_alphabet("a.gguf"), write_checkpoint(tmp_path / "checkpoint")

    assert (plan(path).json["route"], plan(path).json["dtype"]) == ("llamacpp-cpu", "q8_0")
    assert plan(path, vram_bytes=8000 * MIB).json["route"] == "llamacpp-cuda"
    assert "llamacpp" not in plan(checkpoint, vram_bytes=8000 * MIB).stdout
    assert "such as --route llamacpp-cpu" in plan(path, "--route=ort-cpu").stderr
    assert "is not a GGUF model" in plan(checkpoint, "--route=llamacpp-cpu").stderr


@pytest.mark.parametrize(("kv_dtype", "bits"), [("f16", 16), ("float32", 32), ("q8_0", 8.5)])
def test_the_cache_has_whole_cells_of_its_type_for_each_sequence(kv_dtype, bits):
    sizes = ("--max-model-len=300", "--max-num-seqs=3", f"--kv-dtype={kv_dtype}")
    budget = plan(write_alphabet("a.gguf"), *sizes).json["budget"]

    assert budget["kv_bytes_per_token"] == 2 * 2 * WIDTH * bits / 8
    assert budget["kv_bytes"] == 3 * 512 * budget["kv_bytes_per_token"]


def test_a_sliding_layer_keeps_only_its_window_and_one_chunk():
    window = {"gemma2.attention.sliding_window": 512}
    budget = plan(write_alphabet("a.gguf", family="gemma2", entries=window)).json["budget"]
    assert budget["kv_bytes"] == (4096 + 512 + 256) * 2 * WIDTH * 2


def test_the_plan_says_how_many_layers_fit_and_that_many_are_admitted():
    path, cuda = write_alphabet("a.gguf", layers=8), "--route=llamacpp-cuda"
    whole = plan(path, cuda, vram_bytes=8000 * MIB).json
    assert whole["offload"] == {"layers": 9, "on_gpu": 9, "fitting": 9}
    layer = whole["budget"]["kv_bytes"] // 8 + whole["budget"]["weights_bytes"] // 8
    small = whole["budget"]["peak_bytes"] - int(2.5 * layer)

    refused = plan(path, cuda, vram_bytes=small)
    assert (refused.status, refused.json["offload"]["fitting"]) == (2, 6)
    assert refused.json["refusals"][-1]["remedy"] == "Pass --gpu-layers 6."
    assert not plan(path, cuda, "--gpu-layers=7", vram_bytes=small).json["admitted"]
    split = plan(path, cuda, "--gpu-layers=6", vram_bytes=small)
    assert "6 of 9 layers are offloaded to the GPU, and 6 fit there." in split.stderr
    moved = split.json["budget"]["host_bytes"] - whole["budget"]["host_bytes"]
    assert (split.json["admitted"], moved) == (True, pytest.approx(3 * layer, rel=0.1))


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--dtype=q4_k_m", "a.gguf is in q8_0, not q4_k_m"),
        ("--gpu-layers=3", "does not support --gpu-layers on cpu"),
        ("--kv-dtype=q4_0", "has blocks of 32 values"),
        ("--kv-dtype=int4", "one of float16, "),
    ],
)
def test_an_option_that_cannot_apply_is_refused(option, said):
    ran = plan(write_alphabet("a.gguf", entries={"llama.attention.head_count": 16}), option)
    assert (ran.status, said in ran.stderr) == (2, True)


def test_a_split_model_on_the_hub_is_planned_without_a_download(monkeypatch, tmp_path):
    (folder := tmp_path / "repository" / "Q4_0").mkdir(parents=True)
    first = write_alphabet(folder / "tiny-Q4_0.gguf", "Q4_0", split_max_tensors=8)
    write_alphabet(folder.parent / "tiny-Q8_0.gguf")
    with serving_hub(folder.parent, monkeypatch):
        remote = harness_process("plan", "--model", f"{REPO}:q4_0", host()).json

    assert (remote["dtype"], remote["budget"]) == ("q4_0", plan(first).json["budget"])
    assert not list((tmp_path / "hub").rglob("*.gguf"))


def test_a_folder_or_repository_of_gguf_files_gets_the_way_to_name_one(monkeypatch, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    write_alphabet(folder / "tiny-Q8_0.gguf")
    with serving_hub(folder, monkeypatch):
        remote = harness_process("plan", "--model", REPO, host())
    for ran in (remote, plan(folder)):
        assert (ran.status, "pass the file, or the repository and a" in ran.stderr) == (2, True)


def test_place_says_which_command_takes_a_gguf():
    ran = harness("place", write_alphabet("a.gguf"))
    assert (ran.status, "accept --only placement" in ran.stderr) == (2, True)
