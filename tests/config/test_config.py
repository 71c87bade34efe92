from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_harness import BadInput
from edge_harness.config import values
from edge_harness.config.settings import OPTIONS, parse_given
from edge_harness.routes.table import load_config

PROFILE = """
threads = 1
max-tokens = 10
label = { rack = "é4" }

[routes.ort-cpu]
threads = 2
env = { A = 1 }

[routes.small]
base = "ort-cpu"
dtype = "int4"
runtime-reserve = "1GiB"
provider-options = { use_arena = false }
env = { B = "2" }
"""


def configured(text, **given):
    Path("edge-harness.toml").write_text(text, encoding="utf-8")
    return load_config(given)


def test_the_command_line_wins_over_a_route_table_and_that_over_the_top():
    config = configured(PROFILE, max_tokens="20", label=["job=7"])
    cpu, other = config.route_settings["ort-cpu"], config.route_settings["ort-dml"]

    assert (cpu.threads, other.threads, cpu.max_tokens) == (2, 1, 20)
    assert cpu.label == {"rack": "é4", "job": "7"}
    assert configured(PROFILE, threads="3").route_settings["small"].threads == 3


def test_a_new_route_starts_from_its_base():
    config = configured(PROFILE, route=["small,ort-cpu", "small"])
    route, settings = config.routes["small"], config.route_settings["small"]

    assert config.selected_routes() == ("small", "ort-cpu")
    assert (route.env, route.runtime_reserve) == ({"A": "1", "B": "2"}, 1 << 30)
    assert route.provider.options == {"use_arena": "false"}
    assert (settings.dtype, settings.threads) == ("int4", 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_profile_saved_on_windows_reads_like_a_clean_one(encoding):
    clean = configured(PROFILE)
    Path("edge-harness.toml").write_bytes(PROFILE.replace("\n", "\r\n").encode(encoding))
    assert load_config({}) == clean


def test_relative_paths_start_from_the_profile(tmp_path):
    (tmp_path / "lab" / "model").mkdir(parents=True)
    Path("lab/host.toml").write_text('history = "h.jsonl"\nmodel = "model"\nreference = "org/id"')
    settings = load_config({"host_profile": "lab/host.toml"}).settings

    assert (settings.history, Path(settings.model)) == (
        tmp_path / "lab/h.jsonl",
        tmp_path / "lab/model",
    )
    assert settings.reference == "org/id"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_tokens = 1", 'Did you mean "max-tokens"'),
        ("[routes.ort-cpu]\npyhton = 'x'", r'in \[routes.ort-cpu\].*Did you mean "python"'),
        ("threads = true", "must be a whole number"),
        ("route = 'ort-cup'", 'Did you mean "ort-cpu"'),
        ("routes = ['ort-cpu']", r"\[routes.NAME\] tables"),
        ("[routes.mine]", 'needs a "base"'),
        ("[routes.a]\nbase = 'b'\n[routes.b]\nbase = 'a'", "its own base"),
        ('[routes.ort-dml]\npython = "C:\\Users\\me\\python.exe"', "single quotes"),
        ('[routes.ort-dml]\npython = "C:\\tools\\bin"', "single quotes"),
        ("threads = ", "line 1|end of document"),
        pytest.param("a = " + "[" * 5000, "Cannot use the host profile", id="nested"),
        pytest.param("#" * (2 << 20), "larger than 1 MiB", id="huge"),
    ],
)
def test_a_bad_profile_names_the_cause(text, message):
    with pytest.raises(BadInput, match=message):
        configured(text)


def test_a_named_profile_must_exist():
    with pytest.raises(BadInput, match="cannot be read"):
        load_config({"host_profile": "absent.toml"})


@pytest.mark.parametrize(
    ("text", "size"), [("8GiB", 8 << 30), ("1.5 gb", 1_500_000_000), (4096, 4096), ("2Mi", 2 << 20)]
)
def test_sizes(text, size):
    assert values.size(text) == size


scalars = st.text() | st.integers() | st.floats() | st.booleans()


@given(
    st.sampled_from(list(OPTIONS)),
    scalars | st.lists(scalars) | st.dictionaries(st.text(), scalars),
)
def test_any_value_is_parsed_or_refused_by_name(name, value):
    try:
        parsed = parse_given({name: value}, "<{}>".format)
    except BadInput as error:
        assert f"<{name}>" in str(error)  # noqa: PT017
    else:
        assert parse_given(parsed, str) == parsed, "A parsed value must be a valid value."


@pytest.mark.parametrize(
    ("routes", "selected"), [("ort-dml", ("server",)), ("ort-dml,server", ("ort-dml", "server"))]
)
def test_a_url_on_the_command_line_is_never_passed_over_for_the_profiles_route(routes, selected):
    Path("edge-harness.toml").write_text(f"route = '{routes}'\ndtype = 'int4'")
    config = load_config({"url": "http://me:hunter2@127.0.0.1:1"})

    assert config.selected_routes() == selected
    assert (config.route_settings["server"].dtype == "int4") == ("ort-dml" in selected)
    assert "hunter2" not in repr(config.settings)
