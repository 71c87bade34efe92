"""The import of llama-bench's results. integration/test_llama_bench.py runs the real program."""

import csv
import json
from pathlib import Path

import pytest

from ..support.commands import harness, read_history
from ..support.histories import write

SAMPLE = Path(__file__).with_name("llama-bench.jsonl")
ROWS = list(map(json.loads, SAMPLE.read_text().splitlines()))
DECODE = ROWS[1]


def imported(rows):
    records = harness("history", "import", write(rows, "theirs.jsonl")).json["records"]
    return [record for record in records if record["kind"] == "benchmark"]


def test_each_test_keeps_its_samples_and_its_shape():
    names = ("prefill_tok_s", "decode_tok_s", "combined_tok_s")
    for record, row, name in zip(imported(ROWS), ROWS, names, strict=True):
        assert record["metrics"][name]["values"] == pytest.approx(row["samples_ts"], rel=1e-5)
        assert record["metrics"][name]["definition"].startswith("llama-bench")
        assert (record["route"], record["model"]) == ("llama-bench", "models/Q4_K_M.gguf")
        assert record["params"] == {
            **{"dtype": "q4_k_m", "threads": 1, "backend": "BLAS", "concurrency": 1},
            **{"prompt_tokens": row["n_prompt"], "gen_tokens": row["n_gen"], "context_tokens": 2},
        }


def test_each_description_gives_its_quantisation():
    dtypes = {
        "llama 8B Q8_0": "q8_0",
        "llama 7B mostly Q4_0 (guessed)": "q4_0",
        "qwen3moe 30B.A3B Q3_K - Large": "q3_k_l",
        "llama 8B Q2_K - Medium": "q2_k",
        "llama 8B IQ2_XXS - 2.0625 bpw": "iq2_xxs",
        "llama 8B IQ3_S mix - 3.66 bpw": "iq3_m",
        "gpt-oss 20B MXFP4 MoE": "mxfp4_moe",
        "llama ?B all F32": "float32",
        "gemma3 1B BF16": "bfloat16",
        "llama 8B unknown, may not work": "unknown",
    }
    records = imported([DECODE | {"model_type": each} for each in dtypes])
    assert [record["params"]["dtype"] for record in records] == list(dtypes.values())


def test_a_swept_setting_has_its_own_series_in_one_run():
    changes = ({}, {"flash_attn": True}, {"type_k": "q8_0", "use_mmap": False}, {"future": "on"})
    records = imported([DECODE | each for each in changes])

    configs = [record["params"].get("config") for record in records]
    assert configs == [None, "flash_attn=1", "type_k=q8_0 use_mmap=0", "future=on"]
    assert len({record["run_id"] for record in records}) == 1


def test_a_file_that_grew_adds_only_its_new_run():
    later = [row | {"test_time": "2026-12-29T05:00:00Z"} for row in ROWS]
    first, second = imported(ROWS), imported(ROWS + later)

    assert len(first) == len(second) == 3
    assert first[0]["run_id"] != second[0]["run_id"]
    assert [each["params"] for each in first] == [each["params"] for each in second]


def test_the_json_of_an_interrupted_run_gives_its_complete_tests():
    Path("cut.json").write_text(json.dumps(ROWS, indent=2)[:-50], "utf-16")
    ran = harness("history", "import", "cut.json")
    assert (ran.json["added"], "skipped text" in ran.stderr) == (3, True)


def test_a_csv_that_a_spreadsheet_saved_is_read():
    row = {key: int(it) if isinstance(it, bool) else it for key, it in DECODE.items()}
    with Path("saved.csv").open("w", encoding="utf-8-sig", newline="") as file:
        names = [key for key in row if not key.startswith("samples")]
        csv.writer(file, delimiter=";").writerows([names, [], map(row.get, names)])
    harness("history", "import", SAMPLE, "saved.csv")

    _, from_json, *_, from_csv, _ = read_history()
    assert from_csv["params"] == from_json["params"]
    assert from_csv["metrics"]["decode_tok_s"]["values"] == [2e9 / DECODE["avg_ns"]]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("| model    |  size | test |   t/s |\n", '"-o json"'),
        ('build_commit,build_number,avg_ns\n"3c585b3","1"', "line 2 has 2 of 3 columns"),
        (json.dumps(DECODE | {"samples_ns": [0]}), "samples_ns"),
        (json.dumps(DECODE | {"test_time": "noon"}), "noon"),
    ],
)
def test_a_bad_file_is_explained(text, said):
    Path("bad").write_text(text)
    ran = harness("history", "import", "bad")
    assert (ran.status, said in ran.json["error"]["message"]) == (2, True)
