"""The twelve prompts. After a change to any of them, new runs cannot be compared with old runs."""

import itertools

from ...models.tokenizer import Chat, TextCodec

LONG_PROMPT_TOKENS = 2000

_SHORT_CHAT = [{"role": "user", "content": "Why does a laptop slow down when it gets hot?"}]

# No system message: some models' templates reject one.
_MEDIUM_CHAT = [
    {
        "role": "user",
        "content": "We run a weather station on a hill, powered by a small solar panel and a "
        "lead-acid battery. Since November it has stopped sending data at about four each morning, "
        "and it comes back an hour or two after sunrise.",
    },
    {
        "role": "assistant",
        "content": "That pattern points to the battery running flat overnight. How old is it, and "
        "has anything been added to the station lately?",
    },
    {
        "role": "user",
        "content": "The battery is five years old. In October we added a camera that uploads a "
        "picture every ten minutes. I can visit once this month, with a multimeter and whatever "
        "fits in a rucksack. What should I measure, and what should I bring?",
    },
]

SHORT_CHATS: dict[str, Chat] = {"short-chat": _SHORT_CHAT, "medium-chat": _MEDIUM_CHAT}

RAW_TEXTS = {
    "story": "The ferry had already left when Ilse reached the quay, so she",
    "explanation": "A suspension bridge carries its load in three stages. First,",
    "python": 'def merge_sorted(left, right):\n    """Merge two sorted lists into one."""\n',
    "sql": "-- The ten customers who spent the most last year\nSELECT",
    "sequence": "Powers of two: 1, 2, 4, 8, 16, 32, 64,",
    "arithmetic": "A tank holds 1,250 litres and drains at 37.5 litres a minute. After 12 minutes,",
    "chinese": "秋天到了，山上的树叶慢慢变红，",
    "russian": "Зимой в нашем городе рано темнеет, и поэтому",
    "arabic": "في الصباح الباكر يخرج الصيادون إلى البحر 🌊 ثم",
}

ENDLESS_TEXT = "\nCounting to 5000: 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11,"
"""A text that models continue for long, for a server that cannot ignore end-of-text."""

_FEWEST_TOKENS_PER_DAY = 12
_PLACES = ("north pump", "intake grille", "settling tank", "east valve", "chlorine store")
_FINDINGS = (
    "ran smoothly, and nothing was changed",
    "was noisier than usual, so the bearing was greased",
    "had a slow leak, which stopped once the gasket was replaced",
    "was blocked by leaves after the night's wind",
    "could not be checked because the path was flooded",
    "showed some rust, which was brushed off and painted",
    "tripped its breaker twice, for no reason that could be found",
)


def twelve_prompts(tokenizer: TextCodec) -> dict[str, list[int]]:
    encoded = {name: tokenizer.encode(chat) for name, chat in SHORT_CHATS.items()}
    logs = (tokenizer.encode(_long_chat(days)) for days in range(2, LONG_PROMPT_TOKENS, 2))
    encoded["long-chat"] = next((ids for ids in logs if len(ids) > LONG_PROMPT_TOKENS), [])
    return encoded | {name: tokenizer.encode(text) for name, text in RAW_TEXTS.items()}


def counting_prompts(tokenizer: TextCodec) -> list[list[int]]:
    """Return three short prompts of one length, whose answers differ and have no natural end."""
    return [tokenizer.encode(f"Counting: {n}, {n + 1}, {n + 2},") for n in (1, 4, 7)]


def prompt_of_length(tokenizer: TextCodec, tokens: int) -> list[int]:
    """Return exactly `tokens` tokens of a log, whose next line depends on the earlier lines."""
    return tokenizer.encode(_log(days=tokens // _FEWEST_TOKENS_PER_DAY + 1))[:tokens]


def _log(days: int) -> str:
    rounds = zip(range(1, days + 1), itertools.cycle(_PLACES), itertools.cycle(_FINDINGS))
    return "\n".join(
        f"Day {day}: the {place} {finding}. Pressure was {310 + day * 37 % 90} kPa."
        for day, place, finding in rounds
    )


def _long_chat(days: int) -> Chat:
    log = _log(days)
    question = "Summarise the faults in this log, and say which part needs attention first."
    return [{"role": "user", "content": f"Here is a waterworks' daily log.\n\n{log}\n\n{question}"}]
