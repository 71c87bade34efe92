"""Cancel a voice in the middle of a long text, and observe what its worker does then."""

import asyncio
import time
from dataclasses import dataclass

from ....errors import Unverified, WorkerError
from ....machine.processes import ProcessTree
from ...inference.model import InferenceModel
from ...outputs import check_outputs
from ...text.activity_watch import QUIET_CORES, QUIET_S

_SENTENCE = "This sentence is spoken again and again, until the listener has heard enough. "
_SENTENCES = 200
_POLL_S = 0.005
_NEXT_TEXT = "The next request."


@dataclass
class VoiceCancellation:
    """The evidence of the cancellation criterion for a voice."""

    sentence_s: float
    """The time that one sentence took."""
    stop_s: float | None = None
    """The time from the cancel to the worker's answer. None if the worker had to be killed."""
    idle_cores: float | None = None
    """The worker's CPU use after the cancel. None if it cannot be observed."""
    next_request_problem: str | None = None

    @property
    def keeps_working(self) -> bool:
        return self.idle_cores is not None and self.idle_cores > QUIET_CORES

    def __str__(self) -> str:
        if self.stop_s is None:
            return "did not stop"
        return f"stopped in {self.stop_s:.3f} s; a sentence takes {self.sentence_s:.3f} s"


async def cancel_speech(model: InferenceModel, min_db: float) -> VoiceCancellation:
    before, started = await model(_NEXT_TEXT), time.monotonic()
    sentences = model.stream(_SENTENCE * _SENTENCES)
    await anext(sentences)
    seen = VoiceCancellation(time.monotonic() - started)

    async def listen() -> None:
        async for _ in sentences:
            pass

    spoken, listening = model.program.started, asyncio.create_task(listen())
    while model.program.started == spoken and not listening.done():
        await asyncio.sleep(_POLL_S)
    if (await asyncio.wait([listening], timeout=seen.sentence_s / 4))[0]:
        listening.result()
        raise Unverified("The voice finished the text before it could be cancelled.")
    cancelled = time.monotonic()
    listening.cancel()
    await asyncio.wait([listening])
    if not model.is_usable:
        return seen
    seen.stop_s = time.monotonic() - cancelled
    if not model.route.python.is_foreign:
        seen.idle_cores = await _cores_when_idle(model)
    try:
        after = await model(_NEXT_TEXT)
    except WorkerError as error:
        seen.next_request_problem = str(error)
    else:
        (check,) = check_outputs({"audio": after.samples}, {"audio": before.samples}, min_db)
        seen.next_request_problem = None if check.ok else f"it gave other {check}"
    return seen


async def _cores_when_idle(model: InferenceModel) -> float:
    """Wait until the worker is quiet or --cancel-timeout ends, and return its CPU use then."""
    worker = ProcessTree([model.program.worker.pid])
    deadline = time.monotonic() + model.route.settings.cancel_timeout
    while True:
        started = time.monotonic()
        await asyncio.sleep(QUIET_S)
        cores = worker.take_cpu_s() / (time.monotonic() - started)
        if cores <= QUIET_CORES or time.monotonic() > deadline:
            return cores
