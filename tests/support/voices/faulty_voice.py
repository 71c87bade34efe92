"""The real worker, with the fault that the variable EDGE_HARNESS_FAULTS names."""

import os
import threading

from edge_harness.worker import serve
from edge_harness.worker.inference.service import ModelService
from edge_harness.worker.runtimes.tasks.piper.program import Speak
from tests.support.patching import after, replaces

FAULT = os.environ["EDGE_HARNESS_FAULTS"]
Z = 31  # The tiny voice's id of that letter.
cancelled = threading.Event()
after(ModelService, "interrupt", lambda _: cancelled.set())
long_sentences = []


def spin():
    while True:
        pass


@replaces(Speak, "run")
def run(original, self, inputs):
    if len(inputs["ids"]) > 150 and "cancel" in FAULT:
        long_sentences.append(inputs)
        if len(long_sentences) == 2:  # The cancel then arrives during this sentence.
            cancelled.wait()
            if FAULT == "hangs_at_a_cancel":
                threading.Event().wait()
            if FAULT == "works_on_after_a_cancel":
                threading.Thread(target=spin, daemon=True).start()
    outputs = original(self, inputs)
    if FAULT == "is_too_quiet" or (FAULT == "changes_after_a_cancel" and cancelled.is_set()):
        outputs["audio"] = outputs["audio"] * 0.9
    if FAULT == "is_too_quiet_for_zzz" and list(inputs["ids"][2:7:2]) == [Z, Z, Z]:
        outputs["audio"] = outputs["audio"] * 0.9
    if FAULT == "is_silent":
        outputs["audio"] = outputs["audio"] * 0
    return outputs


serve.main()
