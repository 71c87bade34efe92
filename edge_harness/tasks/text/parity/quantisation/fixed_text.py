"""The text on which a model's predictions are compared with a reference's."""

import hashlib
from dataclasses import dataclass, field

from .....errors import Refused, Unverified
from .....sessions.distribution import Distribution
from .....sessions.text import TextEngine
from ..references import read_source

TEXT_TOKENS = 384

# After a change to this text, new runs are not compared with old runs. It is ASCII, so that no
# token ends inside a character. It has no blank line, because Ollama takes each prefix as text, and
# a blank line is tokenised differently at the end of a text.
TEXT = """\
The observatory on Mount Averin was built in 1911, when the nearest town was still lit by gas. \
Its founder, the Tessaly Harbour Society, had spent ten years measuring tides before it turned to \
the stars, and it chose the site for its dry air. Everything was carried up by mule, including a \
lens that weighed 140 kilograms and took nine days to reach the summit.
Three instruments were installed. The refractor was used for double stars, the transit circle \
kept the time for the railway, and a small camera photographed the same twelve fields on every \
clear night. The camera was the cheapest of the three, but its glass plates turned out to be the \
most valuable, because they show how the sky has changed over a century.
In 1987 a student from Quillbrook College found the plates in a cellar. Damp had spoiled about a \
fifth of them. He scanned the rest, and wrote a short program to find stars whose brightness \
varied:
def is_variable(readings, limit=0.3):
    mean = sum(readings) / len(readings)
    return max(abs(value - mean) for value in readings) > limit
The program reported 212 stars, of which 57 were already known. "We assumed a mistake," says the \
Quillbrook College report, "so every one was checked by eye." Most of the others were real, \
although a few proved to be specks of dust on the glass plates.
Today the town has grown into a city, and its lights make the sky too bright for research. The \
refractor is opened to visitors on Fridays, and the transit circle stands in the railway museum. \
Schoolchildren who climb Mount Averin are shown the cellar, the camera and the notebook in which \
the Tessaly Harbour Society recorded the weather. Its first entry says only that the night was \
clear, the wind was from the north, and the mules were tired.
Why did nobody look at the plates for so long? One reason is that comparing two photographs by \
hand takes about an hour, and there were more than eight thousand of them. Another is that the \
catalogue had been lost in a fire, so the boxes carried dates but no positions. The student had \
to recognise each field from the pattern of its brightest stars, which is now a routine task for \
a computer but was then a whole winter's work.
"""


@dataclass(frozen=True)
class Predictions:
    """A model's distribution for each of `tokens[start:]`."""

    tokens: list[int] = field(default_factory=list)
    start: int = 0
    rows: list[Distribution] = field(default_factory=list)
    why_missing: str | None = None

    @property
    def top_tokens(self) -> int | None:
        """The number of tokens in each distribution, or None if it has the whole vocabulary."""
        return min((len(row.ids) for row in self.rows if row.ids is not None), default=None)

    @property
    def definition(self) -> str:
        """What the metrics were measured on. Metrics of different definitions are not compared."""
        text = hashlib.sha256(TEXT.encode()).hexdigest()[:8]
        kept = "whole vocabulary" if self.top_tokens is None else f"top {self.top_tokens}"
        return f"tokens {self.start} to {len(self.tokens) - 1} of text {text}, {kept}"


async def predict_fixed_text(engine: TextEngine) -> Predictions:
    """Return the engine's predictions for the text's second half, as llama-perplexity scores it."""
    try:
        sizes = read_source(engine.route.settings.reference, engine.plan.model).architecture
    except (Refused, Unverified):
        return Predictions()  # The token comparison reports the missing reference.
    vocabulary = sizes.vocabulary
    if not engine.tokenizer.is_exact:
        return Predictions(why_missing="The server's tokenizer is unknown. Give --tokenizer.")
    # A server may generate one more token, and llama-server stops before its context is full.
    length = min(TEXT_TOKENS, engine.max_model_len - 2, sizes.context_limit)
    tokens = list(engine.tokenizer.encode(TEXT))[: max(0, length)]
    if (start := len(tokens) // 2 + 1) >= len(tokens):
        return Predictions(why_missing="The context is too short. Raise --max-model-len.")
    if not all(0 <= token < vocabulary for token in tokens):
        return Predictions(why_missing="The text has tokens outside the reference's vocabulary.")
    try:
        rows = await engine.distributions(tokens, start)
    except Unverified as error:
        return Predictions(why_missing=str(error))
    if len(rows) != len(tokens) - start or not all(row.fits(vocabulary) for row in rows):
        return Predictions(
            why_missing="The log-probabilities do not fit the text or the reference."
        )
    return Predictions(tokens, start, rows)
