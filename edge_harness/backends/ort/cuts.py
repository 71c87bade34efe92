"""Cuts of a graph on ONNX Runtime, and the program that reproduces a fault without the harness."""

import json
import shutil
import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import onnx

from ...config.secrets import scrub_data, secret_values
from ...models.graphs.work import weigh_nodes
from ...sessions.cuts import CutSession
from ...sessions.placement import Placement
from ...worker.wire import calls
from ...worker.wire.tensors import Array
from .placement import measure_placement

_SCRIPT = Path(calls.__file__).parents[1] / "runtimes" / "ort" / "reproduce.py"


class OrtCutSession(CutSession):
    def _load_call(self, path: Path, threads: int) -> calls.LoadGraph:
        # A provider that caches compiled code must not take one cut for another.
        compiled = self._folder / "compiled" / f"{zlib.crc32(path.read_bytes()):08x}"
        source = calls.GraphSource(self.route.python.path_to(path))
        provider = self.route.provider_for_worker(compiled)
        return calls.LoadOrtGraph(provider, threads, source, self._optimise, None)

    async def measure(self, cut: onnx.ModelProto, inputs: Mapping[str, Array]) -> Placement:
        evidence = await (await self.worker()).call(calls.GetEvidence())
        kernels, shapes = evidence.kernels or [], {name: it.shape for name, it in inputs.items()}
        seen = {kernel.name: kernel.output_shapes for kernel in kernels}
        copy = onnx.ModelProto.FromString(cut.SerializeToString())  # Weighing changes the model.
        work = weigh_nodes(copy, shapes, seen, Counter(it.name for it in kernels))
        return measure_placement(self.route, evidence, work)

    async def write_script(self, folder: Path, least_db: float, runs: int) -> Path:
        choice = self.route.provider_for_worker()
        setup = await (await self.worker()).call(calls.DescribeProvider(choice))
        described = {
            **vars(setup),
            "optimise": self._optimise,
            "runs": runs,
            "min_snr_db": least_db,
            "device": str(self.route.device),
            "versions": self.versions,
        }
        secrets = secret_values(self.route.spec.env, choice.options)
        text = json.dumps(scrub_data(described, secrets), indent=2)
        (folder / "setup.json").write_text(text + "\n", encoding="utf-8")
        return Path(shutil.copyfile(_SCRIPT, folder / _SCRIPT.name))
