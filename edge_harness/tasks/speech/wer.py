"""Score transcripts by their word error rate, ignoring case and punctuation."""

import re
import unicodedata
from dataclasses import dataclass

from ..inference.accuracy import Grade

# Thai, Lao, Myanmar, Khmer, kana and Han are written without spaces, so each character counts.
_UNSPACED = re.compile("([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff])")
_APOSTROPHES = re.compile("['\u2019]")


def words_of(text: str) -> list[str]:
    """Return the words in lower case. Punctuation separates words, except for apostrophes."""
    letters = _APOSTROPHES.sub("", unicodedata.normalize("NFKC", text).casefold())
    spaced = "".join(" " if unicodedata.category(it)[0] == "P" else it for it in letters)
    return _UNSPACED.sub(r" \1 ", spaced).split()


def word_errors(expected: str, heard: str) -> int:
    """Count the substituted, deleted and inserted words."""
    import jiwer

    found = jiwer.process_words(*(" ".join(words_of(it)) for it in (expected, heard)))
    return int(found.substitutions + found.deletions + found.insertions)


@dataclass
class WordErrorRate:
    """All the errors so far, over all the expected words."""

    errors: int = 0
    words: int = 0

    @property
    def value(self) -> float:
        return self.errors / max(1, self.words)

    def grade(self, expected: str, heard: str, heard_by_reference: str) -> Grade:
        """Add a sample, and return both scores: 1 - WER, weighted by the number of words."""
        words, errors = len(words_of(expected)), word_errors(expected, heard)
        self.errors += errors
        self.words += words
        weight = max(1, words)  # A word that is heard in silence is an error too.
        scores = (1 - it / weight for it in (errors, word_errors(expected, heard_by_reference)))
        texts = (" ".join(words_of(it)) for it in (heard, heard_by_reference))
        return Grade(next(scores), next(scores), weight, *texts)
