import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from edge_harness import BadInput
from edge_harness.models.files import Folder
from edge_harness.models.tokenizer import TextStream, Tokenizer

from ..support.models import write_tokenizer

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def bytewise(tmp_path_factory):
    return Tokenizer(Folder(write_tokenizer(tmp_path_factory.mktemp("tokenizer"))))


def pieces(tokenizer, prompt, ids):
    stream = TextStream(tokenizer, prompt)
    return [stream.step(token, index == len(ids) - 1) for index, token in enumerate(ids)]


@given(prompt=st.text(), text=st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_streamed_text_is_the_complete_text(bytewise, prompt, text):
    assert "".join(pieces(bytewise, bytewise.encode(prompt), bytewise.encode(text))) == text


def test_a_character_is_emitted_with_its_last_byte_or_at_the_end_of_the_stream(bytewise):
    assert pieces(bytewise, [], bytewise.encode("é海")[:-1]) == ["", "é", "", "\ufffd"]


def test_the_first_token_keeps_its_leading_space(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁good": 0, "▁day": 1}, "▁good"))
    words.decoder = tokenizers.decoders.Metaspace()
    words.save(str(tmp_path / "tokenizer.json"))
    assert pieces(Tokenizer(Folder(tmp_path)), [0], [1, 1]) == [" day", " day"]


@pytest.mark.parametrize(
    ("template", "rendered"),
    [
        (None, "User: Hi\n\nAssistant:"),
        ([{"name": "default", "template": "{{ messages[0].content }}!"}], "Hi!"),
        (
            "{% generation %}{{ messages | tojson }}{% endgeneration %}",
            str(HELLO).replace("'", '"'),
        ),
    ],
)
def test_chat_templates(tmp_path, template, rendered):
    tokenizer = Tokenizer(Folder(write_tokenizer(tmp_path, chat_template=template)))
    assert tokenizer.decode(tokenizer.encode(HELLO)) == rendered


@pytest.mark.parametrize("template", ["{{ raise_exception('No.') }}", "{{ ''.__class__.__mro__ }}"])
def test_a_template_can_refuse_but_cannot_run_code(tmp_path, template):
    with pytest.raises(BadInput, match="chat template"):
        Tokenizer(Folder(write_tokenizer(tmp_path, chat_template=template))).encode(HELLO)


@pytest.mark.parametrize(
    "template",
    [
        "{{ 1 / 0 }}",
        "{{ range(10 ** 9) | list }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{{ '{a}'.format() }}",
        "{{ [].pop() }}",
        "{{ '\\ud800' }}",
    ],
)
def test_any_error_in_a_template_is_bad_input(tmp_path, template):
    with pytest.raises(BadInput, match="chat template"):
        Tokenizer(Folder(write_tokenizer(tmp_path, chat_template=template))).encode(HELLO)
