"""The `diagnose` commands for a model that failed parity or accuracy: one for each graph."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...models.graphs.graph_file import GraphFile
from ...models.graphs.options import GraphOptions
from ...worker.wire.tensors import Tensors
from ..graph.hint import diagnose_command, save_samples
from .counterparts import counterparts, with_names
from .model import InferenceModel
from .parity import last_call


async def commands_for(
    model: InferenceModel, samples: Sequence[Tensors], floats: Mapping[str, Path], most_calls: int
) -> list[str]:
    """Save each graph's real inputs for the samples. `floats` has the graphs in float32."""
    commands = []
    with tempfile.TemporaryDirectory("-edge-harness") as scratch:
        recorded = [Path(scratch, str(number)) for number in range(len(samples))]
        for folder, sample in zip(recorded, samples, strict=True):
            folder.mkdir()
            await model.program.record_calls(folder, most_calls)
            model.answer(sample)
        await model.program.record_calls(None)
        for name, path in model.program.loading.graphs.items():
            if not (first := last_call(recorded[0], name)):
                continue
            calls = filter(None, (last_call(folder, name) for folder in recorded))
            saved = save_samples(model.route, path, (inputs for inputs, _ in calls))
            source, reference = floats.get(name, path), None
            if source != path and (names := counterparts(source, path, first[1])):
                graph = GraphFile(path, GraphOptions(), first[0])
                reference = with_names(source, graph, names, saved)
            commands.append(diagnose_command(model.route, path, saved, reference))
    return commands
