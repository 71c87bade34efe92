"""The quantisation checks on a real model: their margins, and `kl_source` against llama.cpp's tool.

Give a GGUF file as --edge-model with its --edge-reference, or a checkpoint with --edge-dtype int4.
The comparison needs llama-perplexity in llama-server's folder, and the file's float32 version as
model.gguf beside it.
"""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from subprocess import check_output

import pytest

from edge_harness.models.dequantised.checkpoint import write_dequantised
from edge_harness.models.model import read_model
from edge_harness.planning.planner import make_plan
from edge_harness.sessions.text import load_engine
from edge_harness.tasks.text.parity.quantisation import fixed_text
from edge_harness.tasks.text.parity.quantisation.quality import measure_quality
from edge_harness.tasks.text.parity.references import read_source, source_model
from tests.support.quantised import GgufFile, OnnxFile, zero_a_sector

pytestmark = [pytest.mark.peers, pytest.mark.edge_benchmark]

LEAST_MARGIN = 1.5
MOST_RELATIVE_DIFFERENCE, MOST_NATS = 0.1, 0.001
# From 32 tokens on, a build with BLAS multiplies in float32, which it never does when it decodes.
DECODE_LIKE_BATCH = 16


async def measure(route, model):
    settings = replace(route.settings, model=str(model), max_model_len=512)
    async with await load_engine(make_plan(replace(route, settings=settings))) as engine:
        predictions = await fixed_text.predict_fixed_text(engine)
    source, sizes = read_source(settings.reference, engine.plan.model), predictions.tokens
    async with source_model(source, settings, len(sizes), len(predictions.rows)) as scorer:
        return engine, source, await measure_quality(engine, predictions, source, scorer)


async def test_margins(edge_route, edge_record, tmp_path):
    engine, source, honest = await measure(edge_route, edge_route.settings.model)
    edge_record(honest=honest)
    if edge_route.name.startswith("llamacpp"):
        copy = GgufFile(shutil.copy(edge_route.settings.model, tmp_path))
    else:
        copy = OnnxFile(shutil.copytree(engine.loaded_model.weights.folder, tmp_path / "copy"))
    copy.scale_rope_base(0.5)
    named = replace(edge_route.settings, reference=source.files.name)
    *_, wrong = await measure(replace(edge_route, settings=named), copy.path)
    zero_a_sector(copy)
    tensors, _ = write_dequantised(
        read_model(str(copy.path)), source, source.files.fetch(), tmp_path
    )

    lines = (honest, "With half the RoPE base:", wrong, "With a zeroed sector:", *tensors.damaged)
    edge_record(half_the_rope_base=wrong, summary="\n".join(map(str, lines)))
    assert (honest.breaches(), len(tensors.damaged)) == ([], 1)
    bound = honest.dequantised.bound
    assert honest.dequantised.mean * LEAST_MARGIN < bound < wrong.dequantised.mean / LEAST_MARGIN


async def test_kl_against_llama_perplexity(edge_route, edge_record, tmp_path):
    if edge_route.name != "llamacpp-cpu":
        pytest.skip("The comparison is defined for llamacpp-cpu.")
    model, text = Path(edge_route.settings.model), tmp_path / "text"
    *_, quality = await measure(edge_route, model)
    text.write_text(fixed_text.TEXT * 2)  # The tool wants two chunks, though it is to use one.

    def perplexity(file, *options):
        command = [Path(edge_route.program).with_name("llama-perplexity"), "-m", file, "-f", text]
        command += ["-c", fixed_text.TEXT_TOKENS, "-b", fixed_text.TEXT_TOKENS, "--chunks", 1]
        command += ["-t", edge_route.settings.threads or -1, "--no-warmup"]
        command += ["--kl-divergence-base", tmp_path / "logits", *options]
        return check_output(list(map(str, command)), text=True)

    def divergence(*options):
        printed = perplexity(model, "--kl-divergence", *options)
        return float(re.search(r"Mean +KLD: +(\S+)", printed)[1])

    perplexity(model.with_name("model.gguf"))
    own, peer, in_one_batch = (
        quality.source.mean,
        divergence("-ub", DECODE_LIKE_BATCH),
        divergence(),
    )
    summary = f"{quality}\n{own:.5f} against {peer:.5f}, or {in_one_batch:.5f} in one batch"
    edge_record(summary=summary, own=own, peer=peer, peer_in_one_batch=in_one_batch)
    assert own == pytest.approx(peer, rel=MOST_RELATIVE_DIFFERENCE, abs=MOST_NATS)
