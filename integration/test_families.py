"""The planner against a real tiny model of every causal-LM family in transformers."""

import json
import sys

import pytest

from edge_harness.backends.ort.support import export_support
from edge_harness.backends.support import WITHOUT_STANDARD_CACHE, transformers_families
from edge_harness.errors import Refused
from edge_harness.models.architecture import read_architecture
from edge_harness.models.architecture.config import text_config
from edge_harness.models.architecture.families import MEASURED_FAMILIES, family_defaults
from edge_harness.models.generative import require_text_generation
from edge_harness.models.model import read_model
from edge_harness.routes.interpreters.interpreter import Interpreter
from tests.support.commands import ROOT, python

HERE = Interpreter(sys.executable)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    ran = python("-m", "integration.families.measure", folder, cwd=ROOT)
    assert ran.status == 0, ran.stderr[-2000:]
    return folder


@pytest.fixture(scope="module")
def truth(folder):
    return json.loads((folder / "truth.json").read_text())


@pytest.fixture(scope="module")
def built(truth):
    return {family: it for family, it in truth["caches"].items() if "error" not in it}


def planned(config):
    return read_architecture(config, "config.json")


def is_enough(sizes, real):
    """Return whether the planned growth and state are at least the real ones."""
    state = real["state_values"] if real["worker_runs_it"] else 0
    has_state = sizes.linear_layers * sizes.state_bytes >= 4 * state
    return has_state and sizes.kv_bytes_per_token(2) >= 2 * real["values_per_token"]


def test_kv_bytes_are_exact_for_95_percent_of_all_families(truth, built):
    exact = {
        family
        for family, real in built.items()
        if planned(real["config"]).kv_bytes_per_token(2) == 2 * real["values_per_token"]
    }
    known = {family for family, real in built.items() if planned(real["config"]).is_cache_known}
    errors = {family: it["error"] for family, it in truth["caches"].items() if "error" in it}
    print(
        f"{len(exact)} of {len(truth['caches'])} are exact. Not built:",
        json.dumps(errors, indent=1),
    )

    assert known - exact == set()
    assert len(known) >= 0.95 * len(truth["caches"]), errors  # A family that was not built counts.


def test_only_measured_families_are_called_known(built):
    measured = {text_config(real["config"])["model_type"] for real in built.values()}
    assert MEASURED_FAMILIES - measured == set()


def test_no_plan_is_too_low(built):
    assert [name for name, it in built.items() if not is_enough(planned(it["config"]), it)] == []


def test_the_planned_sliding_windows_are_the_real_ones(built):
    for family, real in built.items():
        windows = sorted(it.window for it in planned(real["config"]).attention if it.window)
        assert windows == real["windows"], family


def test_the_upper_bound_would_cover_each_family_if_it_were_new(built):
    for family, real in built.items():
        config = text_config(real["config"])
        config = family_defaults(config["model_type"]) | config
        config = {
            key: it for key, it in config.items() if key not in ("text_config", "thinker_config")
        }
        bound = planned(config | {"model_type": "unheard_of"})
        assert not bound.is_cache_known
        assert is_enough(bound, real), family


def test_a_config_without_head_dim_gets_its_family_s_default(built):
    for family, real in built.items():
        config = text_config(real["config"])
        if real["default_head_dim"] and "kv_lora_rank" not in config:
            defaults = family_defaults(config["model_type"])
            assert defaults.get("head_dim") == real["default_head_dim"], family


def test_torch_routes_admit_the_families_that_the_worker_runs(truth, built):
    assert transformers_families(HERE) == truth["caches"].keys()
    runs = {family for family, real in built.items() if real["worker_runs_it"]}
    assert runs == built.keys() - WITHOUT_STANDARD_CACHE
    for family in runs:
        require_text_generation(built[family]["config"], family)


def test_a_prompt_in_chunks_gives_the_logits_of_the_whole_prompt(truth):
    assert max(truth["chunking"].values()) < 1e-4, truth["chunking"]


def test_ort_routes_admit_the_classes_that_export_and_run(folder, truth):
    def is_admitted(name):
        try:
            return export_support(HERE, read_model(str(folder / name)).weights).is_supported
        except Refused:
            return False

    tried = {name: it["export"] for name, it in truth["exports"].items() if "export" in it}
    works = {name for name, outcome in tried.items() if "error" not in outcome}
    assert set(filter(is_admitted, tried)) == works, tried
    assert {"LlamaForCausalLM", "Qwen3ForCausalLM"} <= works
    assert {"Gemma3ForCausalLM", "Lfm2ForCausalLM"} <= tried.keys() - works
