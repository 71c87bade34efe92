"""Phi-3 with LongRoPE, across `original_max_position_embeddings`, against transformers."""

import json

import pytest

from edge_harness import open_engine
from edge_harness.models.model import read_model
from edge_harness.tasks.text.parity.references import source_model
from tests.support.commands import python
from tests.support.models import write_tokenizer

pytestmark = pytest.mark.usefixtures("forked_torch")

SWITCH, NEW_TOKENS = 32, 12
# The answer ends before the switch, ends at it, crosses it, or starts at it or after it.
PROMPTS = [[(7 * at + size) % 256 for at in range(size)] for size in (9, 21, 26, 32, 33, 70)]

_SAVE_AND_GENERATE = f"""
import json, sys, torch, transformers

torch.manual_seed(0)
factors = {{"short_factor": [1.0] * 8, "long_factor": [2.0 + n for n in range(8)]}}
config = transformers.Phi3Config(
    vocab_size=257, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
    num_attention_heads=4, initializer_range=0.2, bos_token_id=256, eos_token_id=256,
    pad_token_id=256, max_position_embeddings=128, original_max_position_embeddings={SWITCH},
    rope_scaling={{"type": "longrope", **factors}},
)
model = transformers.Phi3ForCausalLM(config).eval()
model.save_pretrained(sys.argv[1])
model.generation_config = transformers.GenerationConfig(max_new_tokens={NEW_TOKENS})
print(json.dumps([model.generate(torch.tensor([it]))[0, len(it):].tolist() for it in {PROMPTS}]))
"""


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    """Return the checkpoint, a cache for its export, and the tokens of `generate`."""
    folder = tmp_path_factory.mktemp("phi3")
    ran = python("-c", _SAVE_AND_GENERATE, folder)
    assert ran.status == 0, ran.stderr
    return write_tokenizer(folder), tmp_path_factory.mktemp("cache"), json.loads(ran.last_line)


@pytest.mark.parametrize(
    "route",
    [{"route": "ort-cpu"}, {"route": "ort-cpu", "genai": True}, {"route": "torch-cpu"}],
    ids=str,
)
async def test_the_engine_and_the_references_give_the_tokens_of_generate(phi3, route, monkeypatch):
    model, cache, expected = phi3
    monkeypatch.setenv("EDGE_HARNESS_CACHE", str(cache))
    sizes = {"max_num_batched_tokens": 8, "threads": 1, "dtype": "float32"}
    async with open_engine(model=model, **route, **sizes) as engine:
        for prompt, tokens in zip(PROMPTS, expected, strict=True):
            stream = await engine.submit(prompt, max_tokens=NEW_TOKENS, ignore_eos=True)
            assert (await stream.finish()).token_ids == tokens, len(prompt)
    assert engine.plan.workload.max_num_batched_tokens == SWITCH + 1

    async with engine.route.spec.backend.open_plain(engine.plan, on_cpu=False) as plain:
        assert [await plain.generate(prompt, NEW_TOKENS) for prompt in PROMPTS] == expected
    if route == {"route": "torch-cpu"}:
        settings = engine.route.settings
        async with source_model(read_model(str(model)), settings, 128, NEW_TOKENS) as reference:
            for prompt, tokens in zip(PROMPTS, expected, strict=True):
                scores = await reference.score(prompt, tokens)
                assert (scores.choices, max(scores.gaps)) == (tokens, 0)
