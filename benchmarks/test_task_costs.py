"""The harness's own cost on classifiers and encoders: throughput, budget and memory over time."""

import re
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
import psutil
import pytest
import transformers
from task_cases import case_of

from edge_harness.bench.ab.pairing import measure_pairs
from edge_harness.worker.inference.parts import array_to_text

RESNET, VIT = "microsoft/resnet-50", "google/vit-base-patch16-224"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

pytestmark = [pytest.mark.peers, pytest.mark.edge_benchmark]


def plain_loop(model, graph, threads):
    """Return a function that answers a sample as a script would, in this process."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(graph, options, ["CPUExecutionProvider"])
    if model == MINILM:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)

        def embed(sample):
            inputs = tokenizer(array_to_text(sample["text"]), truncation=True, return_tensors="np")
            vector = session.run(None, dict(inputs))[0][0].mean(0)
            return vector / np.linalg.norm(vector)

        return embed
    processor = transformers.AutoImageProcessor.from_pretrained(model, backend="pil")
    return lambda it: session.run(None, dict(processor(it["picture"], return_tensors="np")))[0][0]


@pytest.mark.parametrize("name", [RESNET, VIT, MINILM])
async def test_throughput(edge_route, edge_record, name):
    if edge_route.name != "ort-cpu":
        pytest.skip("The comparison is defined for ort-cpu.")
    async with case_of(edge_route, model=name) as case:
        model, samples = await case.model(), case.timed_samples
        threads = edge_route.settings.threads or psutil.cpu_count(logical=False)
        plain = plain_loop(name, model.program.loading.graphs["model"], threads)
        (answer,) = model.answer(samples[0]).values()
        assert answer == pytest.approx(plain(samples[0]), abs=1e-4), "The work differs."

        def rate_of(function):
            async def measure(number):
                chosen = samples if name == MINILM else [samples[number % len(samples)]] * 2
                function(chosen[0])  # The first run after a pause is slow.
                started = time.perf_counter()
                for sample in chosen:
                    function(sample)
                return {"samples_s": len(chosen) / (time.perf_counter() - started)}

            return measure

        sides = rate_of(plain), rate_of(model.answer)
        pairs = await measure_pairs(*sides, {"samples_s": "higher"}, max_time=25, settle_s=0.05)
    edge_record(summary=pairs.describe("samples_s"))
    edge_record.metric(
        "ratio", [ratio := pairs.ratio("samples_s").value], unit="x", better="higher"
    )
    assert ratio >= 0.95


@pytest.mark.parametrize("dtype", ["float32", "a8w8"])
@pytest.mark.parametrize("name", [RESNET, VIT, MINILM])
async def test_task_budget(edge_route, edge_record, name, dtype):
    async with case_of(edge_route, model=name, dtype=dtype) as case:
        if not case.plan.admitted:
            pytest.skip(case.plan.refusals[0].message)
        seen = await case.check_memory()
    ratio = seen.budget_bytes / seen.peak_bytes
    edge_record(seen, summary=f"{seen}, {ratio:.3f}x")
    assert 1 <= ratio <= 1.2


@pytest.mark.parametrize("kind", ["pictures", "texts"])
async def test_memory_over_samples(edge_route, edge_record, tmp_path, kind):
    """Score 1,000 samples and then 10,000, and compare the peaks of all processes together."""
    from tests.support import task_models

    write_model, write_data = {
        "pictures": (task_models.write_classifier, task_models.write_pictures),
        "texts": (task_models.write_encoder, task_models.write_texts),
    }[kind]
    model, peaks = str(write_model(tmp_path / "model")), []
    for count in (1000, 10_000):
        data = write_data(tmp_path / str(count), count)
        async with case_of(edge_route, model=model, data=data) as case:
            await case.load()
            # Reset this process's peak, or an export or an earlier test would hide the growth.
            Path("/proc/self/clear_refs").write_text("5")
            assert (await case.check_accuracy()).samples == count
            processes = (psutil.Process(), *psutil.Process().children(recursive=True))
            peaks.append(sum(map(peak_mib, processes)))
    edge_record(summary=f"{peaks[0]:.0f} MiB after 1,000 {kind}, {peaks[1]:.0f} MiB after 10,000")
    assert peaks[1] <= 1.02 * peaks[0]


def peak_mib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
