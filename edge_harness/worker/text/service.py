"""What every text engine's worker offers once its model is loaded."""

import threading
from collections.abc import Sequence
from typing import Any

from ..service import Service, immediate
from .request import Request, Slot
from .scheduler import Scheduler

WARM_UP_TOKENS = 8


class TextService(Service):
    scheduler: Scheduler

    def serve(self, slots: Sequence[Slot], chunk_tokens: int) -> None:
        self.scheduler = Scheduler(slots, chunk_tokens, self.send)
        threading.Thread(target=self.scheduler.run, daemon=True).start()

    @immediate
    def submit(self, **request: Any) -> None:
        self.scheduler.submit(Request(**request))

    @immediate
    def cancel(self, stream: int, epoch: int) -> None:
        self.scheduler.cancel(stream, epoch)

    @immediate
    def acknowledge(self, stream: int, chunks: int) -> None:
        self.scheduler.acknowledge(stream, chunks)

    @immediate
    def status(self) -> dict[str, Any]:
        return self.scheduler.status()
