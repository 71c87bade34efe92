"""The operations that every text engine's worker offers after its model is loaded."""

import threading
from collections.abc import Sequence
from pathlib import Path

from ..service import Service, immediate, queued
from ..wire.calls import Acknowledge, Cancel, GetStatus, SchedulerStatus, Submit, WriteLogits
from .plain import follow
from .request import Request, Slot
from .scheduler import Scheduler

WARM_UP_TOKENS = 8


class TextService(Service):
    scheduler: Scheduler

    def serve(self, slots: Sequence[Slot], chunk_tokens: int) -> None:
        self.scheduler = Scheduler(slots, chunk_tokens, self.send)
        self._chunk_tokens = chunk_tokens
        threading.Thread(target=self.scheduler.run, daemon=True).start()

    @immediate
    def submit(self, call: Submit) -> None:
        self.scheduler.submit(Request(**vars(call)))

    @immediate
    def cancel(self, call: Cancel) -> None:
        self.scheduler.cancel(call.stream, call.epoch)

    @immediate
    def acknowledge(self, call: Acknowledge) -> None:
        self.scheduler.acknowledge(call.stream, call.chunks)

    @immediate
    def status(self, _: GetStatus) -> SchedulerStatus:
        return self.scheduler.status()

    @queued
    def write_logits(self, call: WriteLogits) -> None:
        prompt, rest = call.tokens[: call.start], call.tokens[call.start : -1]
        with self.scheduler.borrow_slot() as slot, Path(call.path).open("wb") as file:
            for logits in follow(slot, prompt, rest, self._chunk_tokens, self.report_progress):
                file.write(logits.astype("<f4").tobytes())
