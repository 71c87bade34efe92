"""Cut streaming text into sentences, so that a voice can start before the text is finished."""

import re

MAX_CHARACTERS = 300
"""Text without a sentence's end is cut at this length, so that the voice does not wait for ever."""

# A full stop ends a sentence only if a space follows: "3.14" and "example.org" go on.
_END = re.compile(r"""[.!?…؟।]+["'”’»)\]*]*(?=\s)|[。！？]+[”」』）]*(?=[^。！？”」』）])|\n""")  # noqa: RUF001
_NOT_AN_END = re.compile(
    r"(?:\b(?:Mrs?|Ms|Dr|Prof|St|vs|e\.g|i\.e|[A-HJ-Z])|^\W*\d{1,2})\.$"  # Or a list item's number.
)


class SentenceSplitter:
    """The sentences do not depend on how the text is divided into pieces."""

    def __init__(self) -> None:
        self._pending = ""

    def add(self, text: str) -> list[str]:
        """Return the sentences that this text completes."""
        self._pending += text
        sentences = []
        while cut := self._first_cut():
            sentences.append(self._pending[:cut].strip())
            self._pending = self._pending[cut:]
        return list(filter(None, sentences))

    def finish(self) -> list[str]:
        """Return the rest of the text."""
        rest, self._pending = self._pending.strip(), ""
        return [rest] if rest else []

    def _first_cut(self) -> int:
        text = self._pending[: MAX_CHARACTERS + 1]
        for end in _END.finditer(text):
            if end[0] == "\n" or not _NOT_AN_END.search(text[: end.end()]):
                return end.end()
        if len(text) <= MAX_CHARACTERS:
            return 0
        return text.rfind(" ") + 1 or MAX_CHARACTERS
