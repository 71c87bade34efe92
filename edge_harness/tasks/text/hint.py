"""The `diagnose` commands for a text model that failed parity."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...models.decoder import ExportedDecoder
from ...models.graphs.inputs import fed_inputs, input_types
from ...models.graphs.outline import read_outline
from ...routes.resolve import ResolvedRoute
from ...worker.wire.tensors import Tensors
from ..graph.hint import diagnose_command, save_samples
from .probe import ProbePart

_MAX_TOKENS = 256


def probe_commands(route: ResolvedRoute, parts: Sequence[ProbePart]) -> Iterator[str]:
    for part in (it for it in parts if it.report.wrong_outputs()):
        graph = Path(part.report.graph.path)
        yield diagnose_command(route, graph, graph.with_name(f"{part.name}-inputs.npz"))


def decoder_commands(
    route: ResolvedRoute, decoder: ExportedDecoder, prompts: Sequence[list[int]]
) -> Iterator[str]:
    """Yield the command for the prefill of the longest prompt, if the harness knows all inputs."""
    if prompts and (inputs := _prefill(decoder, max(prompts, key=len)[:_MAX_TOKENS])):
        yield diagnose_command(route, decoder.graph, save_samples(route, decoder.graph, [inputs]))


def _prefill(decoder: ExportedDecoder, tokens: list[int]) -> Tensors | None:
    model, layout = read_outline(decoder.graph), decoder.layout
    known = {
        layout.input_ids: np.array([tokens]),
        layout.attention_mask: np.ones((1, len(tokens))),
        layout.position_ids: np.arange(len(tokens))[None],
        **{name: np.zeros((1, layout.kv_heads, 0, layout.head_dim)) for name in layout.cache},
    }
    names, types = [value.name for value in fed_inputs(model)], input_types(model)
    if not known.keys() >= set(names):
        return None
    return {name: known[name].astype(types[name]) for name in names}
