"""The path from text to text, against the reference's tokenizer, on exports and on servers."""

import json
import shutil
from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from aiohttp import web

from edge_harness.backends.server.session import ServerEngine
from edge_harness.models.files import Folder
from edge_harness.models.tokenizer import TextStream, Tokenizer
from edge_harness.sessions.text import TextEngine
from edge_harness.sessions.worker_text import WorkerEngine
from edge_harness.tasks.text.parity import references
from edge_harness.tasks.text.parity.encoding import tokenizer_difference
from edge_harness.tasks.text.parity.text_path import _decodings, _is_reply, _with_opening
from edge_harness.worker.wire.calls import Score, Scores, ScoreSome

from ..support import fake_server
from ..support.commands import harness
from ..support.fake_server import FakeServer
from ..support.models import TEMPLATE, edit_json, write_checkpoint, write_tokenizer

BROKEN = "\ufffd"
SAME_LENGTH = {"chat_template": TEMPLATE.replace("[assistant]", "[Assistant]")}
END = {"SpecialToken": {"id": "<end>", "type_id": 0}}
ADDS_BOS = {
    "type": "TemplateProcessing",
    "single": [END, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [],
    "special_tokens": {"<end>": {"id": "<end>", "ids": [256], "tokens": ["<end>"]}},
}


def changed_tokenizer(folder, change=None, **config):
    folder.mkdir(exist_ok=True)
    edit_json(write_tokenizer(folder, **config) / "tokenizer.json", change or (lambda _: None))
    return folder


def swap(one, other):
    def change(tokenizer):
        ids = tokenizer["model"]["vocab"]
        ids[one], ids[other] = ids[other], ids[one]

    return change


def replace(**parts):
    return lambda tokenizer: tokenizer.update(parts)


TOKENIZERS = {
    "the same": ({}, None),
    "padding and other offsets": (
        {"change": lambda it: it["pre_tokenizer"].update(trim_offsets=False), "pad_token": "<end>"},
        None,
    ),
    "the same template in other words": ({"chat_template": "{# ours #}" + TEMPLATE}, None),
    "two letters swapped": ({"change": swap("q", "z")}, "text \"The quay's"),
    "two rare tokens swapped": ({"change": swap("~", "^")}, "decodes [61] as '~'"),
    "a BOS": ({"change": replace(post_processor=ADDS_BOS)}, "From token 0, it gives [256,"),
    "lower case": ({"change": replace(normalizer={"type": "Lowercase"})}, "['t', 'h', 'e'"),
    "NFC": ({"change": replace(normalizer={"type": "NFC"})}, "text 'e\u0301"),
    "no decoder": ({"change": replace(decoder=None)}, "decodes"),
    "another added token": ({"pad_token": "<pad>"}, "text 'a <pad>"),
    "another end of turn": ({"eos_token": "!"}, "decodes [0] as ''"),
    "another template": ({"chat_template": TEMPLATE.replace("[assistant]", "[bot]")}, "chat"),
    "a BOS in the template": ({"chat_template": "<end>" + TEMPLATE}, "it gives [256,"),
    "no template": ({"chat_template": None}, "chat"),
    "a template that trims": (
        {"chat_template": TEMPLATE.replace("content", "content | trim")},
        "Be brief",
    ),
    "a template that raises": ({"chat_template": "{{ 1 / 0 }}"}, "ZeroDivisionError"),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_tokenizers_are_compared_by_what_they_do(tiny_checkpoint, tmp_path, name):
    changes, words = TOKENIZERS[name]
    own = Tokenizer(Folder(changed_tokenizer(tmp_path, **changes)))
    found = tokenizer_difference(own, Tokenizer(Folder(tiny_checkpoint)))
    assert found is None if words is None else words in found


@pytest.fixture
def scoring(monkeypatch):
    """Replace the reference model, which is slow to load. `choose` gives its tokens."""
    reference = SimpleNamespace(choose=None, rules=None)

    async def call(request):
        if isinstance(request, ScoreSome):
            tokens = [request.sequence[at] for at in request.positions]
            return Scores(tokens, [0.0] * len(tokens))
        if not isinstance(request, Score):
            return reference.rules
        tokens = request.tokens
        choices = reference.choose(request.prompt, len(tokens)) if reference.choose else tokens
        return Scores(choices, [float(a != b) for a, b in zip(tokens, choices, strict=True)])

    @asynccontextmanager
    async def worker(*_):
        yield SimpleNamespace(call=call, versions={}), ""

    monkeypatch.setattr(WorkerEngine, "distributions", TextEngine.distributions)  # No logits.
    monkeypatch.setattr(references, "checkpoint_worker", worker)
    monkeypatch.setattr(references, "resolve_helper", lambda *_: None)
    return reference


def check(criterion, *options):
    return harness("accept", "--only", criterion, *options).records[criterion]


def assert_result(record, words):
    assert record["outcome"] == ("failed" if words else "passed"), record["reason"]
    assert not words or words in record["reason"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (None, None),
        ("tokenizer", "encodes the text \"The quay's"),
        ("option", "with its chat template"),
        ("end of text", "ends an answer at the tokens [7]"),
        ("stream", "where the reference decodes"),
    ],
)
def test_an_export(scoring, model_copy, tiny_checkpoint, tmp_path, monkeypatch, fault, words):
    options = ["--route", "ort-cpu", "--model", model_copy, "--reference", tiny_checkpoint]
    definition = model_copy / "tokenizer.json"
    definition.write_text(json.dumps(json.loads(definition.read_bytes()), indent=1), "utf-16")
    if fault == "tokenizer":
        changed_tokenizer(model_copy, swap("q", "z"))
    elif fault == "option":
        options += ["--tokenizer", changed_tokenizer(tmp_path / "other", **SAME_LENGTH)]
    elif fault == "end of text":
        edit_json(model_copy / "genai_config.json", lambda it: it["model"].update(eos_token_id=7))
    elif fault == "stream":
        monkeypatch.setattr(TextStream, "step", lambda *_, **__: BROKEN)
        monkeypatch.setattr("edge_harness.tasks.text.parity.text_path.BROKEN", "\ufffe")
    assert_result(check("parity", *options, "--max-tokens", 4, "--max-model-len", 128), words)


@pytest.mark.parametrize(("rebuilt", "words"), [("NFC", None), ("NFKC", "encodes the text")])
def test_an_export_may_follow_only_the_rules_that_transformers_uses(
    scoring, model_copy, tmp_path, rebuilt, words
):
    source = write_tokenizer(
        write_checkpoint(tmp_path / "source"), tokenizer_class="Qwen2Tokenizer"
    )
    changed_tokenizer(model_copy, replace(normalizer={"type": "NFC"}))
    rules = json.loads((source / "tokenizer.json").read_bytes())
    scoring.rules = json.dumps(rules | {"normalizer": {"type": rebuilt}, "model": {}})
    options = ("--route", "ort-cpu", "--model", model_copy, "--reference", source)
    assert_result(check("parity", *options, "--max-tokens", 1, "--max-model-len", 128), words)


@dataclass
class Served(FakeServer):
    """A server with real tokenizers, and a model whose answer depends on the whole prompt."""

    tokenizers: dict = None
    """The tokenizer behind /tokenize, text prompts and chats."""
    chat_status: int = 200

    async def _route(self, request):
        if request.path == "/v1/chat/completions" and self.chat_status != 200:
            return web.json_response({"error": "No chat template"}, status=self.chat_status)
        return await super()._route(request)

    def encode(self, body):
        kind = "tokenize" if "stream" not in body else "chat" if "messages" in body else "text"
        return self.tokenizers[kind].encode(body.get("messages") or body["prompt"])


@pytest.fixture
def serve(scoring, tiny_checkpoint, monkeypatch):
    honest = Tokenizer(Folder(tiny_checkpoint))
    text = honest.encode("The café by the 海 opens at nine, and closes at five. " * 100)
    starts = [at for at, token in enumerate(text[:50]) if honest.decode([token]) != BROKEN]
    scoring.choose = lambda prompt, count: text[starts[sum(prompt) % 41] :][:count]

    def start(spell=None, tokenizers=(), **traits):
        def answer(prompt, count):
            ids, stream = scoring.choose(prompt, count), TextStream(honest, prompt)
            pieces = [stream.step(token, at == count) for at, token in enumerate(ids, 1)]
            return [
                (it, spell(it, piece) if spell else piece)
                for it, piece in zip(ids, pieces, strict=True)
            ]

        every = dict.fromkeys(("tokenize", "text", "chat"), honest) | dict(tokenizers)
        fast = {"first_token_s": 0, "tok_s": 1e6, "chunk_tokens": 8, "gives_ids": True}
        server = Served(**fast | traits, answer=answer, tokenizers=every)
        monkeypatch.setattr(fake_server, "_ids", server.encode)
        return server

    start.honest = honest
    return start


def parity(server, reference, *options):
    stated = ("--reference", reference, "--dtype", "float32", "--max-tokens", 24)
    with server:
        return check("parity", "--url", server.url, *stated, *options)


@pytest.mark.parametrize("gives_ids", [True, False])
def test_an_honest_server_passes(serve, tiny_checkpoint, gives_ids):
    record = parity(serve(gives_ids=gives_ids), tiny_checkpoint)
    assert_result(record, None)
    checked = record["evidence"]["text_path"]["checked"]
    assert checked == ["tokenizer", "decoded text", "text prompts", "chat endpoint"]


@pytest.mark.parametrize(
    ("where", "changes", "traits", "words"),
    [
        ("tokenize", {"change": swap("q", "z")}, {}, "the server encodes the text"),
        ("tokenize", SAME_LENGTH, {}, "with its chat template"),
        ("text", {"change": replace(post_processor=ADDS_BOS)}, {}, "as 35 tokens, and the"),
        ("chat", {"chat_template": "<end>" + TEMPLATE}, {}, "The chat endpoint made 64 tokens"),
        ("chat", SAME_LENGTH, {}, "Out of bounds"),
        ("chat", SAME_LENGTH, {"gives_ids": False}, "Out of bounds"),
    ],
)
def test_a_server_that_encodes_differently_fails(
    serve, tiny_checkpoint, tmp_path, where, changes, traits, words
):
    other = Tokenizer(Folder(changed_tokenizer(tmp_path / "other", **changes)))
    assert_result(parity(serve(tokenizers={where: other}, **traits), tiny_checkpoint), words)


def change_chats(monkeypatch, change):
    """Make the chat endpoint send `change(text)` for each token, and no token ids."""
    start = fake_server._Reply.__init__

    def changed(reply, *arguments):
        start(reply, *arguments)
        if reply.is_chat:
            reply.tokens = [(token, change(text)) for token, text in reply.tokens]
            reply._gives_ids = False

    monkeypatch.setattr(fake_server._Reply, "__init__", changed)


@pytest.mark.parametrize(
    ("change", "outcome", "words"),
    [
        (str, "passed", ""),
        (lambda _: "", "failed", "reply to short-chat is empty"),
        (lambda _: BROKEN, "skipped", "at the chat endpoint was left out"),
        (str.upper, "failed", "Out of bounds"),
        (str.strip, "failed", "Out of bounds"),
    ],
)
def test_a_chat_reply_without_ids_is_checked_by_its_own_text(
    serve, scoring, tiny_checkpoint, monkeypatch, change, outcome, words
):
    async def greedy_ids(_, prompt, count):  # As llama-server's /completion, which is right.
        return scoring.choose(prompt, count)

    monkeypatch.setattr(ServerEngine, "greedy_ids", greedy_ids)
    change_chats(monkeypatch, change)
    record = parity(serve(), tiny_checkpoint, "--max-model-len", 256)
    assert (record["outcome"], words in (record["reason"] or "")) == (outcome, True)


@pytest.mark.parametrize(
    ("reply", "is_right"),
    [
        ("<think>\nA café.\n</think>\n\nIt is open. <to", True),
        ("A café.It is open.", True),
        ("\nA café.\n\n\nIt is open. ", True),
        ("Acafé.Itisopen.", False),
        ("A caf.It is open.", False),
        ("A café.It is", False),
        ("A café.It is open.<end>", False),
        ("", False),
    ],
)
def test_a_chat_endpoint_may_remove_only_tags_and_the_whitespace_around(reply, is_right):
    assert _is_reply(reply, f"<think>\nA café.\n</think>\n\nIt is open. <to{BROKEN}") == is_right


def test_a_last_token_that_ends_inside_a_character_may_be_withheld():
    pieces = [b"Go", b" to", b" \xf0\x9f"]
    reference = SimpleNamespace(
        spell=lambda ids: [pieces[it] for it in ids],
        decode=lambda ids: b"".join(pieces[it] for it in ids).decode(errors="replace"),
    )
    assert set(_decodings(reference, [0], [1, 2])) == {f" to {BROKEN}", " to"}
    assert set(_decodings(reference, [0], [1, 1])) == {" to to"}


def test_a_trimmed_reply_is_scored_with_its_opening():
    assert _with_opening("Yes", "<think>\nNo") == "<think>\nYes"
    assert _with_opening(" Yes", "No") == " Yes"


@pytest.mark.parametrize(("lost", "words"), [(0, None), (1, "The chat endpoint made 1 tokens")])
def test_a_server_may_leave_cached_tokens_out_of_its_count(
    serve, tiny_checkpoint, monkeypatch, lost, words
):
    def usage(reply, tokens):
        cached = {"cached_tokens": len(reply.prompt) - 1 - lost * reply.is_chat}
        return {"prompt_tokens": 1, "completion_tokens": tokens, "prompt_tokens_details": cached}

    monkeypatch.setattr(fake_server._Reply, "usage", usage)
    assert_result(parity(serve(), tiny_checkpoint, "--max-model-len", 256), words)


@pytest.mark.parametrize("fault", ["every character", "split characters", "no spaces"])
def test_a_server_that_decodes_differently_fails(serve, tiny_checkpoint, fault):
    spell = {
        "every character": lambda *_: BROKEN,
        "split characters": lambda token, _: serve.honest.decode([token]),
        "no spaces": lambda _, piece: piece.strip(),
    }
    assert_result(parity(serve(spell[fault]), tiny_checkpoint), "where the reference decodes")


@pytest.mark.parametrize(
    ("status", "template", "words"),
    [(400, None, None), (404, TEMPLATE, "has a chat template, but"), (500, None, "HTTP 500")],
)
def test_only_a_base_model_may_reject_chats(
    serve, tiny_checkpoint, tmp_path, status, template, words
):
    reference = shutil.copytree(tiny_checkpoint, tmp_path / "reference")
    write_tokenizer(reference, chat_template=template)
    assert_result(parity(serve(chat_status=status), reference), words)


@pytest.mark.parametrize(
    ("traits", "words"),
    [
        ({"chat_status": 400}, None),
        ({"chat_status": 500}, "chat endpoint failed on short-chat"),
        ({"spell": lambda *_: BROKEN}, "Every character"),
    ],
)
def test_some_faults_need_no_reference(serve, traits, words):
    with serve(**traits) as server:
        assert_result(check("prompts", "--url", server.url), words)


def test_a_reference_without_a_tokenizer_is_unverified(scoring, tiny_model, tmp_path):
    (write_checkpoint(tmp_path / "reference") / "tokenizer.json").unlink()
    options = ("--route", "ort-cpu", "--model", tiny_model, "--reference", tmp_path / "reference")
    record = check("parity", *options, "--max-tokens", 1, "--max-model-len", 128)
    assert (record["outcome"], "has no tokenizer.json" in record["reason"]) == ("skipped", True)
