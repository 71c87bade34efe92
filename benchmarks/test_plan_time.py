"""How long `plan` takes for a very large model, compared with the command's start-up time."""

import json
import statistics
import subprocess
import sys
import time

import pytest

SHARDS, SHARD_TENSORS, TENSOR_BYTES = 160, 560, 8 << 20  # About a 670B mixture of experts.
RUNS, MAX_S = 5, 1.0
CONFIG = {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "kv_lora_rank": 512,
    "vocab_size": 129_280,
    "max_position_embeddings": 163_840,
}


def write_sparse_model(folder):
    index = {}
    for shard in range(SHARDS):
        file = f"model-{shard:05}.safetensors"
        tensors = {
            f"model.layers.{shard}.mlp.experts.{number}.weight": {
                "dtype": "BF16",
                "shape": [2048, 2048],
                "data_offsets": [number * TENSOR_BYTES, (number + 1) * TENSOR_BYTES],
            }
            for number in range(SHARD_TENSORS)
        }
        header = json.dumps(tensors).encode()
        with (folder / file).open("wb") as weights:
            weights.write(len(header).to_bytes(8, "little") + header)
            weights.truncate(8 + len(header) + SHARD_TENSORS * TENSOR_BYTES)
        index |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(CONFIG))


def timed(*arguments):
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "edge_harness", *arguments], capture_output=True)
    return time.perf_counter() - started, done.stdout


@pytest.mark.peers
@pytest.mark.edge_benchmark
@pytest.mark.skipif(sys.platform == "win32", reason="NTFS would really write the 700 GiB")
def test_plan_time(edge_route, edge_record, tmp_path):
    write_sparse_model(tmp_path)
    plans = [timed("plan", "--model", tmp_path, "--json", "-") for _ in range(RUNS)]
    plan_s = [seconds for seconds, _ in plans]
    help_s = statistics.median(timed("--help")[0] for _ in range(RUNS))

    edge_record.metric("plan_s", plan_s, unit="s", better="lower")
    edge_record(summary=f"plan {statistics.median(plan_s):.2f} s, --help {help_s:.2f} s")
    assert json.loads(plans[0][1])["budget"]["weights_bytes"] > 700 << 30
    assert statistics.median(plan_s) < MAX_S
