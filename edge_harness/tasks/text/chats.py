"""The checks of a model's text that need no reference: the chat endpoint, and readable text."""

from dataclasses import dataclass, field

from ...errors import WorkerError
from ...sessions.text import TextEngine
from .prompt_set import SHORT_CHATS
from .prompts import Generation, Generations

BROKEN = "\N{REPLACEMENT CHARACTER}"

_ENOUGH_CHARACTERS = 32


@dataclass
class ChatReplies:
    """The replies of a server's chat endpoint. A worker has no endpoint, and so no replies."""

    replies: list[Generation] = field(default_factory=list)
    refusal: str | None = None
    """Why the server takes no chats. That is correct for a base model."""
    failure: str | None = None


async def send_chats(engine: TextEngine, generations: Generations) -> ChatReplies:
    """Send the short chats as messages, so that the server applies its own chat template."""
    chats = ChatReplies()
    count, with_ids = generations.asked_tokens, bool(engine.route.settings.reference)
    for name in [each.name for each in generations.done if each.name in SHORT_CHATS]:
        chat = SHORT_CHATS[name]
        stream = await engine.submit(chat, max_tokens=count, ignore_eos=True, with_ids=with_ids)
        try:
            async with stream:
                await stream.finish()
        except WorkerError as error:
            if stream.was_rejected:
                chats.refusal = f"the server's chat endpoint rejects {name}. {error}"
            else:
                chats.failure = f"The server's chat endpoint failed on {name}. {error}"
            break
        chats.replies.append(Generation(name, [], stream.token_ids, stream.text, stream.usage))
    return chats


def text_faults(generations: Generations, chats: ChatReplies) -> list[str]:
    """Describe each fault in the text that is certain without a reference."""
    faults = [chats.failure] if chats.failure else []
    for kind, answers in {"answers": generations.done, "chat replies": chats.replies}.items():
        text = "".join(word for each in answers for word in each.text.split())
        if len(text) >= _ENOUGH_CHARACTERS and not text.strip(BROKEN):
            faults.append(f"Every character of the {kind} is U+FFFD. Check the detokenizer.")
    return faults
