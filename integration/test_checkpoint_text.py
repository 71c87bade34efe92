"""A checkpoint's text files, as the real exporter and transformers read them."""

import json

from edge_harness import open_engine
from edge_harness.models.files import Folder
from edge_harness.models.tokenizer import Tokenizer
from tests.support.commands import harness, python
from tests.support.models import TEMPLATE, write_checkpoint, write_tokenizer

CHAT = [{"role": "user", "content": "Où <tool> est <b>?"}]
_APPLY_TEMPLATES = f"""
import json, sys, transformers

tokenizers = map(transformers.AutoTokenizer.from_pretrained, sys.argv[1:])
options = dict(add_generation_prompt=True, return_dict=False)
print(json.dumps([it.apply_chat_template({CHAT!a}, **options) for it in tokenizers]))
"""


async def test_files_with_a_bom_or_in_utf16_export_and_load(tmp_path):
    model = write_checkpoint(tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE, "utf-8-sig")
    encodings = {"config": "utf-8-sig", "tokenizer": "utf-16", "tokenizer_config": "utf-16"}
    for name, encoding in encodings.items():
        path = model / f"{name}.json"
        path.write_text(path.read_text("utf-8"), encoding)
    before = {path: path.read_bytes() for path in model.iterdir()}

    short = ("--max-tokens", "4", "--max-model-len", "128")
    parity = harness("parity", "--route", "ort-cpu", "--model", model, *short).records["parity"]
    async with open_engine(route="torch-cpu", model=model) as engine:
        stream = await (await engine.submit("Hello", max_tokens=4, ignore_eos=True)).finish()

    assert parity["outcome"] == "passed", parity["reason"]
    assert len(stream.token_ids) == 4
    assert {path: path.read_bytes() for path in model.iterdir()} == before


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
