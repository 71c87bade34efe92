"""Whatever a file or a server holds, the answer is a result or a clean error."""

import contextlib
import copy
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from edge_harness import BadInput, HarnessError
from edge_harness.backends.server.metrics import parse_load
from edge_harness.backends.server.streaming.events import BrokenStream, Transcript
from edge_harness.config import values
from edge_harness.config.settings import OPTIONS, Settings, dashed
from edge_harness.models.graphs.graph_file import GraphFile
from edge_harness.models.graphs.outline import read_outline
from edge_harness.routes.table import load_config

from .support import graphs
from .support.commands import ROOT, harness
from .support.histories import acceptance, grid, write
from .support.models import CONFIG

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
with_files = settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])

EXTREMES = [0, -1, 2**31, 2**63, 10**400, 1e308, 5e-324, "", "0001-01-01T00:00+01:00", "\ud800"]
anything = st.sampled_from(EXTREMES) | st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=4,
)


def places_in(document):
    keys = document if isinstance(document, dict) else range(len(document))
    for key in keys:
        yield document, key
        if isinstance(document[key], dict | list):
            yield from places_in(document[key])


@st.composite
def altered(draw, document):
    """Random JSON would be refused at the door. This differs from a good one in a few places."""
    document = copy.deepcopy(document)
    places = list(places_in(document))
    for index in draw(st.lists(st.integers(0, len(places) - 1), min_size=1, max_size=2)):
        owner, key = places[index]
        owner[key] = draw(anything)
    return document


@st.composite
def damaged(draw, data):
    start = draw(st.integers(0, len(data)))
    end = draw(st.integers(start, start + 4) | st.just(len(data)))
    return data[:start] + draw(st.binary(max_size=4)) + data[end:]


def assert_answers(*command):
    ran = harness(*command)
    assert ran.status in (0, 2, 3), ran.stderr


@settings(with_files, max_examples=20)
@given(st.data())
def test_a_history(data):
    sweep = grid(1, 50, environment={"versions": {"driver": "1"}})[0]
    *criteria, end = acceptance(1, criteria={"memory": {"evidence": {"budget_bytes": 1}}})
    write([*grid(0, 50)[:1], *acceptance(0), *data.draw(altered([sweep, criteria[-1], end]))])

    assert_answers("history", "list")
    assert_answers("history", "merge", "edge-history.jsonl", "--history", "merged.jsonl")
    assert_answers("compare", "--all")
    assert_answers("report", "--output", "page.html", "--output", "page.md")


@with_files
@given(st.data())
def test_another_tools_results(data):
    document = json.loads((ROOT / "tests/results/llama-benchy.json").read_bytes())
    del document["benchmarks"][1:]
    assert_answers("history", "import", write([data.draw(altered(document))], "theirs.json"))


LITERALS = [
    "1",
    "-1",
    "1e400",
    "nan",
    "true",
    "''",
    "'a'",
    "[]",
    "[[1]]",
    "{}",
    "{a=[]}",
    "00:00:00",
]
KEYS = [*map(dashed, OPTIONS), "routes", "base", "env", "python", "runtime-reserve"]
profile_lines = st.builds(
    "{}{} = {}".format,
    st.sampled_from(["", "routes.ort-cpu.", "routes.new.", "routes."]),
    st.sampled_from(KEYS),
    st.sampled_from(LITERALS) | st.text().map(json.dumps),
)


@settings(with_files, max_examples=200)
@given(st.lists(profile_lines, max_size=2).map("\n".join).map(str.encode) | st.binary())
def test_a_profile(content):
    Path("edge-harness.toml").write_bytes(content)
    with contextlib.suppress(BadInput):
        assert "ort-cpu" in load_config({}).routes


@given(st.text() | st.from_regex(r"[0-9.]{1,30} ?[kKmMgGtT]?i?[bB]?", fullmatch=True))
def test_a_size(text):
    with contextlib.suppress(ValueError):
        assert values.size(text) > 0


@pytest.fixture
def checkpoint(tiny_checkpoint):
    return shutil.copytree(tiny_checkpoint, Path("model"))


@settings(with_files, max_examples=80)
@given(st.data())
def test_a_models_config(checkpoint, data):
    rarer = {"sliding_window": 8, "layer_types": ["linear_attention", "sliding_attention"]}
    rarer["quantization_config"] = {"config_groups": {"a": {"weights": {"type": "float"}}}}
    rarer["quantization_config"]["config_groups"]["a"]["weights"]["num_bits"] = 8
    config = data.draw(altered(CONFIG | rarer | {"dtype": "float32", "kv_lora_rank": 4}))
    (checkpoint / "config.json").write_text(json.dumps(config))
    assert_answers("plan", "--route", "ort-cpu", "--model", checkpoint)


@with_files
@given(st.data())
def test_a_safetensors_header(checkpoint, data):
    tensors = {"w": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}, "__metadata__": {}}
    header = json.dumps(data.draw(altered(tensors))).encode()
    whole = len(header).to_bytes(8, "little") + header + bytes(16)
    (checkpoint / "model.safetensors").write_bytes(data.draw(st.just(whole) | damaged(whole)))
    assert_answers("plan", "--route", "ort-cpu", "--model", checkpoint)


@with_files
@given(st.data())
def test_an_exports_config(tiny_model, model_copy, data):
    config = json.loads((tiny_model / "genai_config.json").read_bytes())
    (model_copy / "genai_config.json").write_text(json.dumps(data.draw(altered(config))))
    assert_answers("plan", "--route", "ort-cpu", "--model", model_copy)


@with_files
@given(st.data())
def test_another_hosts_devices(checkpoint, data):
    gpu = {"kind": "gpu_discrete", "name": "G", "pool": "vram:0", "compute_capability": 8.6}
    host = {
        "devices": [
            {**it, "runnable": True} for it in (gpu, {"kind": "cpu", "name": "C", "cores": 2})
        ],
        "pools": [
            {"name": name, "total_bytes": 1 << 33, "available_bytes": 1 << 32}
            for name in ("host_ram", "vram:0")
        ],
    }
    hardware = write([data.draw(altered(host))], "host.json")
    assert_answers("plan", "--model", checkpoint, "--hardware", hardware)


@settings(with_files, max_examples=200)
@given(st.data())
def test_a_graph(data):
    path = Path(graphs.mixed_inputs())
    path.write_bytes(data.draw(damaged(path.read_bytes())))
    with contextlib.suppress(HarnessError):
        assert read_outline(path).graph.output
    with contextlib.suppress(BadInput):
        assert GraphFile(path, Settings()).identity.digest


@given(st.data())
def test_a_servers_stream(data):
    choice = {"delta": {"content": "a"}, "token_ids": [1], "finish_reason": "length"}
    event = {"choices": [choice], "usage": {"completion_tokens": 1}, "timings": {"predicted_n": 1}}
    whole = b"data: " + json.dumps(data.draw(altered(event))).encode() + b"\n\n"
    said = Transcript(max_tokens=4)
    with contextlib.suppress(BrokenStream):
        said.feed(data.draw(st.just(whole) | damaged(whole)), 0.1)
        said.end(0.2)
        assert said.finish_reason


@given(st.data())
def test_a_servers_metrics(data):
    page = b"""vllm:num_requests_running{engine="0"} 1.0 1758801600000
vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"} 3e0
"""
    with contextlib.suppress(HarnessError):
        assert parse_load(data.draw(damaged(page)).decode(errors="replace"), "it").running >= 0
