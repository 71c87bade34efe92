"""How often `diagnose` names a planted fault, how fast it is, and what its remedy restores."""

import os
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import psutil
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from edge_harness.config.cache import cache_folder
from tests.support.diagnosing import diagnose, faulty_provider
from tests.support.graphs import write_graph
from tests.support.real_faults import RealGraph, blamed, computing_nodes, plant_and_diagnose

pytestmark = [pytest.mark.peers, pytest.mark.edge_benchmark]

HERE = Path(__file__).parent
PEER = ("polygraphy==0.53.6", "onnx-graphsurgeon==0.6.1")
PHOTOS = Path(os.environ.get("EDGE_TEST_ENVS", ".ci/built"), "photos", "photos.npz").absolute()
MINILM = "Xenova/all-MiniLM-L6-v2"
FAULTS_PER_GRAPH = 5
# This is `polygraphy run --trt --onnxrt`, with a planted fault in the place of TensorRT.
PEER_CHECK = """
import sys
import onnx
import onnxruntime as ort
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.comparator import Comparator, CompareFunc
from planting import as_faulty_provider
def runner(model, name):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return OnnxrtRunner(ort.InferenceSession(model, options), name)
ort.disable_telemetry_events()
faulty = onnx.load("polygraphy_debug.onnx")
as_faulty_provider(faulty, [sys.argv[1:]])
runners = [runner("polygraphy_debug.onnx", "cpu"), runner(faulty.SerializeToString(), "device")]
close = CompareFunc.simple(atol=1e-3, rtol=1e-3)
sys.exit(not Comparator.compare_accuracy(Comparator.run(runners), compare_func=close))
"""


@pytest.fixture(autouse=True)
def own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def folder():
    """Return the folder with the exported graphs. .ci/envs/photos.sh builds the photos."""
    folder = cache_folder() / "real-graphs"
    if not (folder / "whisper-int8.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, HERE / "real_graphs.py", folder, PHOTOS], check=True)
    return folder


@pytest.fixture(scope="module")
def real_graphs(folder):
    text = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    text.enable_padding(length=16)
    ids = text.encode("The cat sat on the mat and watched the rain.")
    given = {
        "input_ids": ids.ids,
        "attention_mask": ids.attention_mask,
        "token_type_ids": ids.type_ids,
    }
    np.savez(folder / "minilm.npz", **{name: [values] for name, values in given.items()})
    files = {
        "minilm": [hf_hub_download(MINILM, f"onnx/model{it}.onnx") for it in ("", "_quantized")],
        **{it: [folder / f"{it}.onnx", folder / f"{it}-int8.onnx"] for it in ("resnet", "whisper")},
    }
    return {
        f"{name} {precision}": RealGraph(Path(path), Path(paths[0]), folder / f"{name}.npz")
        for name, paths in files.items()
        for precision, path in zip(("float", "int8"), paths, strict=True)
    }


def test_planted_faults_are_named_first(real_graphs, edge_record):
    missed, total = [], 0
    for name, graph in real_graphs.items():
        for number in range(FAULTS_PER_GRAPH):
            chance, total = random.Random(f"{name} {number}"), total + 1
            (fault,), ran = plant_and_diagnose(graph, chance, in_provider=total % 2)
            print(name, "provider" if total % 2 else "file", fault, blamed(ran), flush=True)
            missed += [] if blamed(ran)[:1] == [fault[0]] else [(name, *fault)]
    edge_record(missed=missed, summary=f"{total - len(missed)} of {total} faults named first")
    assert len(missed) <= 2, missed


def test_honest_graphs_have_no_fault(real_graphs, edge_record):
    for name, graph in real_graphs.items():
        ran = diagnose(graph.path, "--inputs", graph.inputs, "--reference", graph.source)
        assert ran.status == 0, f"{name}: {ran.stderr}"
    edge_record(summary=f"no fault in {len(real_graphs)} graphs")


def test_the_remedy_restores_a_per_tensor_resnet(folder, edge_record):
    crops = np.load(folder / "crops.npy")
    Path("samples").mkdir()
    for number, crop in enumerate(crops[:4]):
        np.savez(f"samples/{number}.npz", pixels=crop)
    graph, source = folder / "resnet-per-tensor.onnx", folder / "resnet.onnx"
    ran = diagnose(graph, "--reference", source, "--inputs", "samples", "--output", "out")
    print(ran.stderr)

    def classes(path):
        session = ort.InferenceSession(path)
        return np.array([session.run(None, {"pixels": it})[0].argmax() for it in crops])

    right, remedy = classes(source), ran.json["remedy"]
    before, after = (int((classes(it) == right).sum()) for it in (graph, remedy["graph"]))
    kept = f"{len(remedy['nodes'])} of {len(ran.json['against_reference'])} layers in float"
    edge_record(summary=f"top-1 agreement {before} of {len(crops)}, then {after} with {kept}")
    assert remedy["verified"]
    assert after - before > (len(crops) - before) / 2


def measured(command, variables=()):
    """Run a command. Return its seconds, its CPU seconds and its peak memory, with its children."""
    started, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    with Path("output.txt").open("w") as output:
        environment = {**os.environ, **dict(variables)}
        process = psutil.Popen(list(map(str, command)), stdout=output, env=environment)
    peak = 0
    while process.poll() is None:
        try:
            tree = [process, *process.children(recursive=True)]
            peak = max(peak, sum(it.memory_info().rss for it in tree))
        except psutil.Error:
            continue
        time.sleep(0.1)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - started, sum(after[:2]) - sum(before[:2]), peak


def measured_diagnosis(graph, fault):
    options = ("--route", "ort-cpu", "--threads", 1)
    command = [sys.executable, "-m", "edge_harness", "diagnose", graph, *options]
    seen = measured(command, faulty_provider(fault))
    assert f"1. {fault[0]} (" in Path("output.txt").read_text()
    return seen


@pytest.fixture(scope="module")
def peer_folder():
    """Install Polygraphy by itself. It uses this interpreter's onnx and ONNX Runtime."""
    folder = cache_folder() / "peers" / PEER[0].replace("==", "-")
    if not (folder / "polygraphy").exists():
        install = ["pip", "install", "-q", "--no-deps", "--target", folder, *PEER]
        subprocess.run([sys.executable, "-m", *install], check=True)
    return folder


def test_against_polygraphy(folder, peer_folder, edge_record):
    graph = folder / "resnet.onnx"
    fault = random.Random(0).choice(computing_nodes(onnx.load(graph))), "scale"
    ours = measured_diagnosis(graph, fault)
    onnx.shape_inference.infer_shapes_path(str(graph), "shapes.onnx")  # `reduce` needs them.
    reduce = [
        peer_folder / "bin" / "polygraphy",
        "debug",
        "reduce",
        "shapes.onnx",
        "-o",
        "min.onnx",
    ]
    Path("check.py").write_text(PEER_CHECK)
    paths = os.pathsep.join([str(peer_folder), str(HERE.parent / "tests" / "support")])
    check = ["--check", sys.executable, "check.py", *fault]
    theirs = measured([sys.executable, *reduce, "--mode=bisect", *check], {"PYTHONPATH": paths})
    left = [node.name for node in onnx.load("min.onnx").graph.node]

    assert fault[0] in left
    times = [f"{it[0]:.1f} s ({it[1]:.1f} s of CPU)" for it in (ours, theirs)]
    edge_record(summary=f"diagnose {times[0]}; Polygraphy {times[1]}, and left {len(left)} nodes")
    assert theirs[0] / ours[0] >= 5


def test_cost_stays_in_proportion(edge_record):
    """The graphs are chains of 100 and 1,000 residual blocks, with 1 MiB of weights in each."""
    costs = []
    for count in (100, 1000):
        matrix = np.float32(np.random.default_rng(0).normal(0, 0.003, (512, 512)))
        weights = {f"w{n}": np.roll(matrix, n) for n in range(count)}
        body = " ".join(
            f"m{n} = MatMul(t{n}, w{n}) a{n} = Tanh(m{n}) t{n + 1} = Add(t{n}, a{n})"
            for n in range(count)
        )
        text = f"(float[16,512] t0) => (float[16,512] t{count}) {{ {body} }}"
        graph = write_graph(f"{count}.onnx", text, weights, save_as_external_data=True)
        costs.append(measured_diagnosis(graph, (f"MatMul_{count // 2 * 3}", "negate")))
    _, cpu, memory = (large / small for small, large in zip(*costs, strict=True))
    seen = "; ".join(f"{it[1]:.1f} s of CPU and {it[2] >> 20} MiB" for it in costs)
    edge_record(summary=f"{seen}: {cpu:.1f} times the time, {memory:.1f} times the memory")
    assert max(cpu, memory) <= 12
