"""The service that runs a task's Processor or SourceModel."""

import sys

from ..importing import import_named
from ..inference.service import StepService
from ..service import queued
from ..wire.inference import LoadPart


class PartService(StepService):
    packages = ("numpy",)

    @queued
    def load(self, call: LoadPart) -> None:
        for name in call.hidden_modules:
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        make = import_named(call.part)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(call.threads)
        self.serve(make(call.folder, call.options))
