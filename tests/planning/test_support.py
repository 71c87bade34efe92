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
