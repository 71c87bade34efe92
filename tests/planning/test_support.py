"""`plan` refuses the models that a route cannot run."""

import pytest

from ..support.commands import harness, harness_process
from ..support.models import write_checkpoint

BERT = {"model_type": "bert", "architectures": ["BertModel"]}
T5 = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "hidden_size": None}


def plan(route, model, *options):
    return harness("plan", "--route", route, "--model", model, *options)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (BERT, "does not generate text"),
        (BERT | {"architectures": None}, "does not generate text"),
        (BERT | {"architectures": ["BertLMHeadModel"]}, "does not generate text"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"architectures": ["LlamaModel"]}, "does not generate text"),
        (T5 | {"is_encoder_decoder": True}, "encoder-decoder"),
        (T5 | {"num_decoder_layers": 2}, "encoder-decoder"),
    ],
)
def test_a_model_that_does_not_generate_text_is_refused(tmp_path, changes, said):
    ran = plan("torch-cpu", write_checkpoint(tmp_path / "model", **changes))
    (refusal,) = ran.json["refusals"]
    assert (ran.status, refusal["code"], ran.json["budget"]) == (2, "not_a_text_model", None)
    assert said in refusal["message"]


def test_an_encoder_family_that_was_trained_as_a_decoder_is_admitted(tmp_path):
    changes = BERT | {"architectures": ["BertLMHeadModel"], "is_decoder": True}
    assert plan("torch-cpu", write_checkpoint(tmp_path / "model", **changes)).status == 0


@pytest.mark.parametrize("command", [["run", "--prompt", "Hello"], ["accept"], ["bench"]])
def test_every_command_refuses_an_encoder(tmp_path, command):
    model = write_checkpoint(tmp_path / "model", **BERT)
    ran = harness_process(*command, "--route", "torch-cpu", "--model", model)
    assert ran.status == 2
    assert "does not generate text" in ran.json["error"]["message"]


GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
LFM2 = {"model_type": "lfm2", "architectures": ["Lfm2ForCausalLM"], "full_attn_idxs": [1]}
GEMMA3 = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
CUSTOM = {
    "model_type": "unheard_of",
    "architectures": ["UnheardOfModel"],
    "auto_map": {"AutoModelForCausalLM": "modeling.UnheardOfModel"},
}


@pytest.mark.parametrize(
    "changes",
    [GPT2, LFM2, GEMMA3, {"architectures": None}, {"rope_scaling": {"type": "yarn", "factor": 4}}],
    ids=range(5),
)
def test_what_cannot_be_exported_is_refused_with_a_route_that_takes_it(tmp_path, changes):
    model = write_checkpoint(tmp_path / "model", **changes)
    refused, chosen = plan("ort-cpu", model), harness("plan", "--model", model, "--device", "cpu")

    (refusal,) = refused.json["refusals"]
    assert (refused.status, refusal["code"]) == (2, "architecture_unsupported")
    assert (refused.json["architecture_supported"], "torch-cpu" in refusal["remedy"]) == (
        False,
        True,
    )
    assert (chosen.json["route"], chosen.json["architecture_supported"]) == ("torch-cpu", True)


@pytest.mark.parametrize("route", ["ort-cpu", "torch-cpu"])
def test_custom_code_is_refused_unless_transformers_has_its_own(tmp_path, route):
    (refusal,) = plan(route, write_checkpoint(tmp_path / "custom", **CUSTOM)).json["refusals"]
    assert "trust_remote_code" in refusal["message"]
    assert "--url" in refusal["remedy"]

    ran = plan(route, write_checkpoint(tmp_path / "llama", auto_map=CUSTOM["auto_map"]))
    assert (ran.status, ran.json["architecture_supported"]) == (0, True)
    assert "supports LlamaForCausalLM" in ran.stdout + ran.stderr


@pytest.mark.parametrize("family", ["unheard_of", "rwkv"])
def test_a_family_that_the_torch_worker_cannot_run_is_refused(tmp_path, family):
    ran = plan("torch-cpu", write_checkpoint(tmp_path / "model", model_type=family))
    assert [it["code"] for it in ran.json["refusals"]] == ["architecture_unsupported"]


def test_a_missing_tokenizer_is_refused_unless_another_is_given(tmp_path, tiny_checkpoint):
    model = write_checkpoint(tmp_path / "model")
    (model / "tokenizer.json").unlink()

    assert "no tokenizer.json" in plan("torch-cpu", model).json["refusals"][0]["message"]
    assert plan("torch-cpu", model, "--tokenizer", tiny_checkpoint).status == 0
    assert plan("torch-cpu", tiny_checkpoint, "--tokenizer", model).status == 2


@pytest.mark.parametrize("changes", [{"model_type": "new"}, {"layer_types": ["new", "mlp"]}])
def test_an_unknown_cache_is_called_an_upper_bound(tmp_path, tiny_checkpoint, changes):
    new = plan("torch-cpu", write_checkpoint(tmp_path / "model", **changes))
    known = plan("torch-cpu", tiny_checkpoint)

    assert (new.json["kv_is_upper_bound"], known.json["kv_is_upper_bound"]) == (True, False)
    assert ["upper bound" in it.stdout + it.stderr for it in (new, known)] == [True, False]
    assert new.json["budget"]["kv_bytes"] > 2 * known.json["budget"]["kv_bytes"]
