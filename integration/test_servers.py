"""A shortened acceptance of a real llama-server and a real `vllm serve`."""

import shutil

import pytest

from edge_harness.config.settings import DEFAULT_MODEL
from edge_harness.models.model import open_files
from tests.support.commands import harness
from tests.support.models import edit_json

TOKENS = 16


@pytest.mark.parametrize(
    ("name", "family"), [("llama_server", "llamacpp"), ("vllm_server", "vllm")]
)
def test_a_real_server_passes_every_criterion(request, name, family):
    url = request.getfixturevalue(name).url
    stated = ("--reference", DEFAULT_MODEL, "--dtype", "float32", "--max-tokens", TOKENS)
    ran = harness("accept", "--url", url, *stated, "--max-model-len", 2304)

    records = ran.records
    for criterion in ("cancellation", "parity"):
        assert records[criterion]["outcome"] == "passed", records[criterion]["reason"]
    # All other checks of this criterion passed.
    assert "Raise --max-tokens" in records["prompts"]["reason"]
    requests = records["prompts"]["evidence"]["requests"]
    assert [each["completion_tokens"] for each in requests] == [TOKENS] * 12
    compared = records["parity"]["evidence"]["server"]["compared"]
    assert list(compared.values()) == ["token ids"] * 12
    assert records["acceptance"]["environment"]["versions"]["runtime"][family] != "unknown"


def test_another_model_than_the_reference_fails_parity(llama_server, tmp_path):
    other = shutil.copytree(open_files(DEFAULT_MODEL).fetch(), tmp_path / "other")
    edit_json(other / "config.json", lambda config: config.update(rope_theta=10_000))
    shortened = ("--max-tokens", TOKENS, "--max-model-len", 256)
    ran = harness(
        "parity", "--url", llama_server.url, "--reference", other, "--dtype", "float32", *shortened
    )

    assert "Out of bounds" in ran.records["parity"]["reason"]
    assert (ran.records["parity"]["outcome"], ran.status) == ("failed", 3)
