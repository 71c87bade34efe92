"""Whatever a file or a server holds, the answer is a result or a clean error."""

import contextlib
import copy
import hashlib
import json
import math
import re
import shutil
import tomllib
from pathlib import Path

import onnx
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from edge_harness import BadInput, HarnessError
from edge_harness.backends.server.metrics import parse_load
from edge_harness.backends.server.streaming.events import BrokenStream, Transcript
from edge_harness.config import values
from edge_harness.config.settings import OPTIONS, dashed
from edge_harness.models.graphs.graph_file import GraphFile
from edge_harness.models.graphs.options import GraphOptions
from edge_harness.models.graphs.outline import read_outline
from edge_harness.routes.table import load_config

from .support import graphs
from .support.commands import ROOT, harness
from .support.histories import acceptance, grid, write
from .support.models import CONFIG, edit_json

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


def answer(*command, statuses=(0,)):
    ran = harness(*command)
    assert ran.status in statuses, ran.stderr
    return ran


def assert_answers(*command):
    """Check that `plan` gives a usable budget, a refusal with a remedy, or a clean error."""
    ran = answer(*command, statuses=(0, 2))
    if "error" in ran.json:
        assert (ran.status, ran.json["error"]["code"]) == (2, "bad_input")
    elif ran.status == 0:
        budget = ran.json["budget"]
        assert ran.json["admitted"]
        assert 0 <= min(budget.values()) <= budget["weights_bytes"] < budget["peak_bytes"]
    else:
        assert not ran.json["admitted"]
        assert ran.json["refusals"][-1]["remedy"]


@settings(with_files, max_examples=20)
@given(st.data())
def test_a_history(data):
    sweep = grid(1, 50, environment={"versions": {"driver": "1"}})[0]
    *criteria, end = acceptance(1, criteria={"memory": {"evidence": {"budget_bytes": 1}}})
    good = [*grid(0, 50)[:1], *acceptance(0)]
    write([*good, *data.draw(altered([sweep, criteria[-1], end]))])

    # A damaged record costs no other record.
    assert answer("history", "list").json["records"][: len(good)] == good
    merged = answer("history", "merge", "edge-history.jsonl", "--history", "merged.jsonl").json
    assert merged["added"] + merged["duplicates"] >= len(good)
    answer("compare", "--all", statuses=(0, 3))
    answer("report", "--output", "page.html", "--output", "page.md")


@with_files
@given(st.data())
def test_another_tools_results(data):
    document = json.loads((ROOT / "tests/results/llama-benchy.json").read_bytes())
    del document["benchmarks"][1:]
    (history := Path("edge-history.jsonl")).unlink(missing_ok=True)
    theirs = write([data.draw(altered(document))], "theirs.json")
    ran = answer("history", "import", theirs, statuses=(0, 2))
    if ran.status == 0:
        assert answer("history", "list").json["records"] == ran.json["records"] != []
    else:
        assert (ran.json["error"]["code"], history.exists()) == ("bad_input", False)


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
@given(st.lists(profile_lines, max_size=2).map("\n".join))
@example("threads = 1")
def test_a_profile_means_what_the_same_options_mean(text):
    Path("edge-harness.toml").write_text(text, encoding="utf-8")
    try:
        settings = load_config({}).settings
    except BadInput:
        return
    Path("edge-harness.toml").unlink()
    given = {key.replace("-", "_"): value for key, value in tomllib.loads(text).items()}
    given.pop("routes", None)
    assert settings == load_config(given).settings


@with_files
@given(st.binary().filter(lambda content: b"=" not in content))
def test_a_profile_of_stray_bytes_is_refused_by_name_or_sets_nothing(content):
    Path("edge-harness.toml").write_bytes(b"")
    defaults = load_config({})
    Path("edge-harness.toml").write_bytes(content)
    try:
        config = load_config({})
    except BadInput as error:
        assert "edge-harness.toml" in str(error)  # noqa: PT017
    else:
        assert config == defaults


@given(st.text() | st.from_regex(r"[0-9.]{1,30} ?[kKmMgGtT]?i?[bB]?", fullmatch=True))
@example("1.5 GiB")
@example("2kB")
def test_a_size(text):
    try:
        size = values.size(text)
    except ValueError:
        return
    amount, unit = re.fullmatch(r"\s*([\d.]+)\s*([a-z]*?)b?\s*", text.lower()).groups()
    factors = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
    factors |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
    assert 0 < size == math.ceil(float(amount) * factors[unit])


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


def test_a_lone_surrogate_in_an_exports_config(model_copy):
    edit_json(model_copy / "genai_config.json", lambda it: it["model"].update(decoder="\ud800"))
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
        assert read_outline(path) == onnx.load(path)
    with contextlib.suppress(BadInput):
        digest = GraphFile(path, GraphOptions()).identity.digest
        assert digest == f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"


@given(st.data())
def test_a_servers_stream(data):
    choice = {"delta": {"content": "a"}, "token_ids": [1], "finish_reason": "length"}
    event = {"choices": [choice], "usage": {"completion_tokens": 1}, "timings": {"predicted_n": 1}}
    whole = b"data: " + json.dumps(data.draw(altered(event))).encode() + b"\n\n"
    said = Transcript(max_tokens=4)
    sent = data.draw(st.just(whole) | damaged(whole))
    try:
        said.feed(sent, 0.1)
        said.end(0.2)
    except BrokenStream:
        return
    event = json.loads(re.search(rb"data:(.*)", sent)[1].decode(errors="replace"))
    choice, usage = event["choices"][0], event.get("usage") or {}
    assert said.finish_reason == choice["finish_reason"]
    assert said.usage.completion_tokens == (usage.get("completion_tokens") or None)
    text = (choice.get("delta") or {}).get("content") or ""
    assert "".join(piece.text for piece in said.pieces) == text


@given(st.data())
def test_a_servers_metrics(data):
    page = b"""vllm:num_requests_running{engine="0"} 1.0 1758801600000
vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"} 3e0
"""
    text = data.draw(damaged(page)).decode(errors="replace")
    try:
        load = parse_load(text, "it")
    except HarnessError:
        return
    written = re.search(r"running\s*(?:{.*})?\s*(\S+)", text)[1]
    assert (load.running, load.waiting) == (math.ceil(float(written)), 0)
