from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_harness.tasks.pipeline.running.sentences import MAX_CHARACTERS, SentenceSplitter


def split(*pieces):
    splitter = SentenceSplitter()
    return [*(sentence for piece in pieces for sentence in splitter.add(piece)), *splitter.finish()]


@pytest.mark.parametrize(
    "sentences",
    [
        ["It is 3.14, says example.org.", "Really?!", "Yes"],
        ["Dr. Ng and J. Smith came, e.g. by bus.", "So did I.", 'He said "Go."', "We went."],
        ["1. Boil water.", "2. Wait until 5.", "Done."],
        ["秋天到了。", "树叶变红！", "好"],  # noqa: RUF001
    ],
)
def test_text_is_cut_where_a_reader_would_pause(sentences):
    assert split(*" ".join(sentences)) == sentences


def test_a_sentence_is_given_as_soon_as_the_next_one_starts():
    splitter = SentenceSplitter()
    assert [splitter.add(it) for it in ("Hi", ".", " A", " list\n")] == [
        [],
        [],
        ["Hi."],
        ["A list"],
    ]


@given(
    st.lists(st.sampled_from([*'a1.!。" \n', "Dr", "word " * 30, "x" * 200])).map("".join),
    st.sets(st.integers(0, 600)),
)
def test_nothing_is_lost_and_the_pieces_do_not_matter(text, cuts):
    sentences = split(*(text[a:b] for a, b in pairwise([0, *sorted(cuts), 10**6])))

    assert sentences == split(text)
    assert "".join("".join(sentences).split()) == "".join(text.split())
    assert all(0 < len(it) <= MAX_CHARACTERS + 1 for it in sentences)
