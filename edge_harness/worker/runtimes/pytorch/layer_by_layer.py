"""Run a checkpoint in float32 with the weights of only one layer in memory at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from ...stored_tensors import StoredTensor, list_tensors


def load_layer_by_layer(folder: str, on_layer: Callable[[], None]) -> Any:
    """Return a model whose layers read their weights when they are called, and drop them after."""
    model = _without_weights(folder)
    stored = _match(model, list_tensors(Path(folder)))
    for buffer in model.buffers():
        if id(buffer) in stored:
            buffer.copy_(torch.from_numpy(stored[id(buffer)].read()).reshape(buffer.shape))
    for layer in _layers(model):
        _read_on_call(layer, stored, on_layer)
    return model


def _without_weights(folder: str) -> Any:
    """Build the model with empty parameters. Buffers, such as RoPE's frequencies, are computed."""

    def emptied(_module: Any, _name: str, parameter: Any) -> Any:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), False)

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.nn.modules.module.register_module_parameter_registration_hook(emptied):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def _match(model: Any, tensors: dict[str, StoredTensor]) -> dict[int, StoredTensor]:
    """Return each weight's tensor in the checkpoint, by the weight's `id`."""
    weights, found = model.state_dict(keep_vars=True), {}
    names: dict[int, list[str]] = defaultdict(list)
    for name, weight in weights.items():  # A tied weight has several names.
        names[id(weight)] += [name, name.removeprefix(f"{model.base_model_prefix}.")]
    for key, aliases in names.items():
        stored = next((tensors[name] for name in aliases if name in tensors), None)
        if not stored or stored.shape != tuple(weights[aliases[0]].shape):
            raise MemoryError(
                "the reference does not fit in memory, and cannot run layer by layer, because "
                f"transformers renames or rearranges {aliases[0]} as it loads. Free some memory."
            )
        found[key] = stored
    return found


def _layers(module: Any) -> Iterator[Any]:
    """Yield the modules that are loaded whole. A layer may read its children's weights directly."""
    if isinstance(module, torch.nn.ModuleList):
        yield from module
    elif next(module.parameters(recurse=False), None) is not None:
        yield module
    else:
        for child in module.children():
            yield from _layers(child)


def _read_on_call(
    layer: Any, stored: dict[int, StoredTensor], on_layer: Callable[[], None]
) -> None:
    places = [
        (owner, name, empty)
        for owner in layer.modules()
        for name, empty in owner.named_parameters(recurse=False)
    ]

    def read(*_: object) -> None:
        on_layer()
        for owner, name, empty in places:
            values = torch.from_numpy(stored[id(empty)].read()).reshape(empty.shape)
            setattr(owner, name, torch.nn.Parameter(values, requires_grad=False))

    def drop(*_: object) -> None:
        for owner, name, empty in places:
            setattr(owner, name, empty)

    layer.register_forward_pre_hook(read)
    layer.register_forward_hook(drop)
