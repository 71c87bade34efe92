"""A task's program on PyTorch, which runs the checkpoint without an export."""

from ...sessions.placement import Placement
from ...sessions.steps import ProgramSession
from ...sessions.trace import measure_trace
from ...worker.wire.inference import FirstRun, LoadTorchModel


class PyTorchProgramSession(ProgramSession):
    service, weight_copies = "torch-model", 1.0

    def _load_call(self, threads: int) -> LoadTorchModel:
        loading, python = self.loading, self.route.python
        assert loading.checkpoint and loading.torch_parts  # noqa: PT018
        program, parts = map(python.reference_to, (loading.program, loading.torch_parts))
        folder = python.path_to(python.model_folder(loading.checkpoint))
        provider = self.route.provider_for_worker()
        return LoadTorchModel(
            provider, threads, program, loading.options, parts, folder, loading.dtype
        )

    async def _measure(self, run: FirstRun) -> Placement:
        assert run.trace
        return measure_trace(self.route, run.trace, layers=1)
