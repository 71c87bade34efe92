"""An option that has no effect gets a warning, and an option that has one gets none."""

import re
from pathlib import Path

import pytest

from edge_harness.config.settings import OPTIONS
from edge_harness.routes.registry import installed_routes
from edge_harness.routes.table import load_config

from ..support.commands import harness
from ..support.fake_server import FakeServer


@pytest.mark.parametrize(
    ("routes", "given", "warned"),
    [
        (["server"], {"threads": 1, "url": "lab", "tokenizer": "t"}, ["threads"]),
        (["server", "ort-cpu"], {"threads": 1, "url": "lab", "compile": True}, ["compile"]),
        (["ort-cpu"], {"url": "lab", "poll": 1, "genai": True}, ["url", "poll"]),
        (["ort-cpu"], {"url": "lab", "poll": 1, "clean_window": True}, []),
        (["torch-cpu"], {"genai": True, "seed": 1}, ["genai", "seed"]),
        (["vllm-cpu"], {"compile": True, "seed": 1, "temperature": 1}, []),
    ],
)
def test_an_option_is_named_if_every_route_ignores_it(routes, given, warned, caplog):
    Path("edge-harness.toml").write_text("cuda-graphs = true")
    config = load_config(given)
    config.warn_of_ignored(*map(config.ignored_on, routes))
    assert [message.split()[0] for message in caplog.messages] == warned


@pytest.mark.parametrize("command", ["accept --only=startup", "run --prompt=Hi --max-tokens=1"])
def test_a_command_shows_the_warning_once(command):
    with FakeServer(first_token_s=0) as server:
        ran = harness(*command.split(), "--url", server.url, "--threads=1")
    assert re.findall(r".*no effect.*", ran.stderr) == [
        "--threads has no effect on the route server."
    ]


def test_each_backend_names_real_settings():
    assert all(it.backend.ignored_settings <= OPTIONS.keys() for it in installed_routes().values())


def test_a_profiles_paths_start_at_its_folder(tmp_path):
    Path("lab").mkdir()
    Path("lab/host.toml").write_text("graph = 'g.onnx'\nhardware = 'h.json'")
    settings = load_config({"host_profile": "lab/host.toml"}).settings
    assert (settings.graph, settings.hardware) == (tmp_path / "lab/g.onnx", tmp_path / "lab/h.json")
