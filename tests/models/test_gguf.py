"""Reading GGUF headers, and refusing files that are cut off, foreign or absurd."""

import struct
from pathlib import Path

import gguf
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from edge_harness.errors import Refused
from edge_harness.models.gguf.names import choose_files, is_gguf
from edge_harness.models.model import read_model

from ..support.gguf_files import VOCABULARY, WIDTH, write_alphabet

START = b"GGUF" + struct.pack("<I", 3)


def refusal_of(model):
    with pytest.raises(Refused) as refused:
        read_model(str(model))
    [refusal] = refused.value.refusals
    assert Path(model).name in refusal.message
    return refusal


def test_the_header_is_read_as_the_gguf_library_reads_it():
    path = write_alphabet("a.gguf", tensors={"output": "F16", "blk.1.ffn_up": "Q5_1"})
    weights = read_model(str(path)).weights

    assert {it.name: (it.type, it.offset, it.stored_bytes) for it in weights.tensors.values()} == {
        it.name: (it.tensor_type.name, it.data_offset, it.n_bytes)
        for it in gguf.GGUFReader(path).tensors
    }
    sizes = weights.architecture
    assert (sizes.layers, sizes.vocabulary, sizes.context_limit) == (2, VOCABULARY, 4096)
    assert sizes.kv_bytes_per_token(2) == 2 * 2 * WIDTH * 2


@pytest.mark.parametrize(
    ("kind", "recipe", "dtype"),
    [
        ("Q5_0", gguf.LlamaFileType.MOSTLY_Q4_K_M, "q4_k_m"),
        ("Q4_0", None, "q4_0"),
        ("Q8_0", gguf.LlamaFileType.MOSTLY_F16, "q8_0"),
        ("F16", gguf.LlamaFileType.MOSTLY_Q8_0, "float16"),
    ],
)
def test_the_type_comes_from_the_contents_and_not_from_the_name(kind, recipe, dtype):
    entries = {"general.file_type": recipe and int(recipe)}
    path = write_alphabet("model-Q2_K.gguf", kind, entries=entries)
    assert read_model(str(path)).weights.dtype == dtype


def test_a_split_model_is_read_from_any_part_and_needs_them_all():
    whole = read_model(str(write_alphabet("whole.gguf"))).weights
    first = write_alphabet("split.gguf", split_max_tensors=8)
    second = Path("split-00002-of-00003.gguf")

    for part in (first, second):
        model = read_model(str(part))
        assert model.weight_files()[0] == first.name
        assert model.weights.stored_bytes == whole.stored_bytes
    second.unlink()
    assert f"{second} of {first.absolute()} is missing" in refusal_of(first).message
    assert "is one of 3 parts" in refusal_of(first.rename("renamed.gguf")).message


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "truncated"),
        (b"<!DOCTYPE html><title>Sign in</title>", "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"GGUF" + struct.pack("<I", 1) + bytes(64), "GGUF version 1"),
        (b"GGUF" + struct.pack(">I", 3) + bytes(64), "big-endian"),
        (START + struct.pack("<QQ", 1 << 60, 0), "1,152,921,504,606,846,976 tensors"),
        (START + struct.pack("<QQQ", 0, 1, 1 << 50), "header claims"),
        (START + struct.pack("<QQQIIQ", 0, 1, 0, 9, 8, 1 << 40), "items in a list"),
        (START + struct.pack("<QQ", 0, 0), "names no architecture"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_foreign_or_absurd_file_is_refused(content, said):
    Path("odd.gguf").write_bytes(content)
    assert said in refusal_of("odd.gguf").message


@pytest.mark.parametrize("kept", [10, 2000, -1000])
def test_a_cut_off_file_is_refused(kept):
    path = write_alphabet("cut.gguf")
    path.write_bytes(path.read_bytes()[:kept])
    assert "is truncated" in refusal_of(path).message


@pytest.mark.parametrize(
    ("changes", "code", "said"),
    [
        ({"entries": {"llama.block_count": 4_000_000_000}}, "config_unreadable", "block_count"),
        ({"entries": {"llama.block_count": 3}}, "config_unreadable", "layer 2 is missing"),
        ({"entries": {"llama.context_length": "long"}}, "config_unreadable", "context_length"),
        ({"entries": {"llama.attention.head_count": 1 << 30}}, "config_unreadable", "head_count"),
        ({"entries": {"llama.feed_forward_length": 1 << 30}}, "config_unreadable", "feed_forward"),
        ({"entries": {"tokenizer.ggml.tokens": ["a", "b"]}}, "config_unreadable", "has 2 tokens"),
        ({"tensors": {"token_embd": None}}, "config_unreadable", "no token embedding"),
        ({"entries": {"general.type": "adapter"}}, "not_a_text_model", "not a whole model"),
        ({"entries": {"llama.attention.causal": False}}, "not_a_text_model", "is an encoder"),
        ({"entries": {"tokenizer.ggml.model": None}}, "not_a_text_model", "has no tokenizer"),
    ],
)
def test_a_header_that_describes_no_decoder_is_refused(changes, code, said):
    refusal = refusal_of(write_alphabet("odd.gguf", **changes))
    assert (refusal.code, said in refusal.message) == (code, True)


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    return write_alphabet(tmp_path_factory.mktemp("gguf") / "a.gguf", "Q4_0", 1).read_bytes()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_a_damaged_header_is_read_or_refused(content, data):
    tensors = content.index(b"token_embd")
    place = data.draw(st.integers(0, 450) | st.integers(tensors, tensors + 700))
    damage = data.draw(st.binary(min_size=1, max_size=8))
    Path("a.gguf").write_bytes(content[:place] + damage + content[place + len(damage) :])
    try:
        assert read_model("a.gguf").weights.stored_bytes < 2 * len(content)
    except Refused:
        assert refusal_of("a.gguf").remedy


def test_a_gguf_is_recognised_by_its_name_or_its_first_bytes():
    write_alphabet("sha256-0123")
    Path("folder.gguf").mkdir()
    assert all(map(is_gguf, ["sha256-0123", "missing.GGUF", "org/repo:Q4_K_M"]))
    assert not any(map(is_gguf, ["folder.gguf", "org/repo", "llama3:8b", r"C:\models\a"]))


LISTED = [
    *("m-Q4_K_M.gguf", "m-IQ4_K_M.gguf", "m-Q4_K_M_L.gguf", "mmproj-m-f16.gguf", "m.f16.gguf"),
    *("Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    *("a-Q2_K.gguf", "b-Q2_K.gguf", "README.md"),
]


@pytest.mark.parametrize(
    ("wanted", "files"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("Q8_0", ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]),
        ("b-Q2_K.gguf", ["b-Q2_K.gguf"]),
    ],
)
def test_a_quantisation_selects_its_files(wanted, files):
    assert choose_files("org/m", wanted, LISTED) == files


@pytest.mark.parametrize(
    ("wanted", "said"), [("Q2_K", "as in org/m:a-Q2_K.gguf"), ("Q6_K", "Choose IQ4_K_M, Q2_K, ")]
)
def test_an_ambiguous_or_absent_quantisation_lists_the_choices(wanted, said):
    with pytest.raises(Refused, match=said):
        choose_files("org/m", wanted, LISTED)
