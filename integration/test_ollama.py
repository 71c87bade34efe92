"""Acceptance and benchmarks of a real Ollama."""

import os
import subprocess

import pytest

from edge_harness import open_engine
from edge_harness.config.settings import DEFAULT_MODEL
from tests.support.commands import harness

from .servers import serving

CONTEXT = 2304  # The longest of the twelve prompts just fits.
# The reference's chat template adds this system message, and the one that Ollama picks does not.
SYSTEM = "SYSTEM You are a helpful AI assistant named SmolLM, trained by Hugging Face"


@pytest.fixture(scope="module")
def ollama(built, tmp_path_factory):
    """Start Ollama with the default model in three precisions, and return its address."""
    folder, program = tmp_path_factory.mktemp("ollama"), built("ollama") / "env/bin/ollama"
    variables = {"HOME": str(folder), "OLLAMA_MODELS": str(folder / "models")}
    variables |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
    # serving() appends "--host HOST --port PORT", which Ollama takes only as a variable.
    command = ["bash", "-c", 'OLLAMA_HOST=$2:$4 exec "$0" serve', program]
    with serving(command, folder, variables, health_path="") as server:
        for name in ("model", "Q8_0", "Q4_K_M"):
            source = built("llama-server") / f"{name}.gguf"
            (folder / "Modelfile").write_text(f"FROM {source}\nPARAMETER num_thread 1\n{SYSTEM}")
            env = os.environ | variables | {"OLLAMA_HOST": server.url}
            create = [program, "create", f"smol:{name}"]
            subprocess.run(create, cwd=folder, env=env, check=True, capture_output=True)
        yield server.url


def test_ollama_passes(ollama):
    ran = harness("accept", "--url", ollama, "--model", "smol:Q8_0", "--reference", DEFAULT_MODEL)

    assert (ran.json["verdicts"], ran.status) == ({"server": "PASS"}, 0), ran.stderr
    records = ran.records
    assert records["cancellation"]["evidence"]["from_cpu_time"]
    assert "kl_source" in records["parity"]["metrics"]
    memory = records["memory"]["evidence"]
    assert memory["max_model_len"] == CONTEXT
    assert memory["peak_bytes"] > memory["claimed"]["total_bytes"] / 2 > 0
    assert records["acceptance"]["params"]["dtype"] == "q8_0"


def test_both_quantisations_are_benchmarked_under_their_own_types(ollama):
    models = ("--model", "smol:Q8_0", "--model", "smol:Q4_K_M", "--tokenizer", DEFAULT_MODEL)
    cell = ("--prompt-tokens=64", "--gen-tokens=16", "--concurrency=1", "--benchmarks=sweep")
    ran = harness("bench", "--url", ollama, *models, *cell, "--runs=2", "--warmup-runs=0")

    assert ran.status == 0, ran.stdout
    sweeps = [record for record in ran.json["records"] if record["name"] == "sweep"]
    assert [record["params"]["dtype"] for record in sweeps] == ["q8_0", "q4_k_m"]
    assert all("decode_tok_s" in record["metrics"] for record in sweeps)


async def test_its_log_probabilities_are_those_of_llama_server(ollama, llama_server):
    # The model chooses end-of-text at the last position, where Ollama reports nothing at first.
    text = "<|im_start|>user\nWhat is 2+2?<|im_end|>\n<|im_start|>assistant\n2 + 2 = 4.<|im_end|>"
    async with (
        open_engine(url=ollama, model="smol:model", tokenizer=DEFAULT_MODEL) as engine,
        open_engine(url=llama_server.url) as peer,
    ):
        tokens = engine.tokenizer.encode(text)
        rows, expected = [await it.distributions(tokens, len(tokens) - 4) for it in (engine, peer)]

    assert rows[-1].top_token == tokens[-1]
    for row, other in zip(rows, expected, strict=True):
        by_id = dict(zip(other.ids, other.scores, strict=True))
        assert list(row.scores) == pytest.approx([by_id[token] for token in row.ids], abs=0.1)


def test_ollama_refuses_a_long_prompt_instead_of_cutting_it(ollama):
    ran = harness("run", "--url", ollama, "--model", "smol:Q8_0", "--prompt", "word " * CONTEXT)
    assert ran.status == 3
    assert "exceeds the context length" in ran.json["error"]["message"]
