"""A checkpoint's text files, as the real exporter and transformers read them."""

import json

from edge_harness.models.files import Folder
from edge_harness.models.tokenizer import Tokenizer
from tests.support.commands import harness, python
from tests.support.models import TEMPLATE, edit_json, write_checkpoint, write_tokenizer

CHAT = [{"role": "user", "content": "Où <tool> est <b>?"}]
SHORT = ("--max-tokens", "4", "--max-model-len", "128")
GPT2 = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<end>", "unk_token": "<end>"}
_APPLY_TEMPLATES = f"""
import json, sys, transformers

tokenizers = map(transformers.AutoTokenizer.from_pretrained, sys.argv[1:])
options = dict(add_generation_prompt=True, return_dict=False)
print(json.dumps([it.apply_chat_template({CHAT!a}, **options) for it in tokenizers]))
"""


def test_files_with_a_bom_or_in_utf16_export_and_load(tmp_path, forked_torch):
    model = write_checkpoint(tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE, "utf-8-sig")
    encodings = {"config": "utf-8-sig", "tokenizer": "utf-16", "tokenizer_config": "utf-16"}
    for name, encoding in encodings.items():
        path = model / f"{name}.json"
        path.write_text(path.read_text("utf-8"), encoding)
    before = {path: path.read_bytes() for path in model.iterdir()}

    parity = harness("parity", "--route", "ort-cpu", "--model", model, *SHORT).records["parity"]
    in_torch = harness("run", "--route", "torch-cpu", "--model", model, "--prompt", "Hi", *SHORT)

    assert parity["outcome"] == "passed", parity["reason"]
    assert in_torch.status == 0, in_torch.stderr
    assert {path: path.read_bytes() for path in model.iterdir()} == before


def test_an_export_may_have_the_tokenizer_that_transformers_rebuilds(tmp_path, tiny_model):
    """GPT2Tokenizer disregards the file's normaliser, as it does SmolLM2's rule for digits."""
    source = write_tokenizer(write_checkpoint(tmp_path / "source"), **GPT2)
    edit_json(source / "tokenizer.json", lambda it: it.update(normalizer={"type": "Lowercase"}))
    options = ("--route", "ort-cpu", "--model", tiny_model, "--reference", source, *SHORT)

    parity = harness("parity", *options).records["parity"]

    assert parity["outcome"] == "passed", parity["reason"]


def test_chats_are_encoded_as_transformers_encodes_them(tmp_path):
    configs = {
        "plain": {},
        "tools": {"chat_template": "{% if tools is not none %}Tools{% endif %}{{ documents }}."},
        "json": {
            "chat_template": "  {% if true %}\n{{ messages | tojson(indent=1) }}{% endif %}\n"
        },
        "token map": {"chat_template": "{{ bos_token }}" + TEMPLATE},
        "added": {"added_tokens_decoder": {"257": {"content": "<tool>", "special": True}}},
    }
    for name, config in configs.items():
        (tmp_path / name).mkdir()
        write_tokenizer(tmp_path / name, **config)
    (tmp_path / "token map/special_tokens_map.json").write_text('{"bos_token": "<b>"}')

    ran = python("-c", _APPLY_TEMPLATES, *configs)

    assert ran.status == 0, ran.stderr
    own = [Tokenizer(Folder(tmp_path / name)).encode(CHAT) for name in configs]
    assert own == json.loads(ran.last_line)
