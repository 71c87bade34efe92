"""The pre-processing, program, export and reference of an image classifier."""

from typing import Any

import numpy as np

from ...inference.parts import Options, Processor, Program, SourceModel, TorchPart
from ...wire.tensors import Tensors

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # Pillow's conversion to grey.


class PictureProcessor(Processor):
    """The model's image processor. A sample's "picture" is RGB, as height x width x 3 bytes."""

    def __init__(self, folder: str, options: Options) -> None:
        from transformers import AutoImageProcessor

        super().__init__(folder, options)
        # Pillow's backend needs no PyTorch, and so is the same for the model and its reference.
        self._processor = AutoImageProcessor.from_pretrained(
            folder, backend="pil", trust_remote_code=False, local_files_only=True
        )

    def prepare(self, sample: Tensors) -> Tensors:
        picture = sample["picture"]
        if self.options.get("channels") == 1:
            picture = np.stack([np.rint(row @ _LUMA).astype(np.uint8) for row in picture])[
                ..., None
            ]
        inputs = self._processor(picture, input_data_format="channels_last", return_tensors="np")
        return {"pixel_values": inputs["pixel_values"].astype(np.float32)}


class Classify(Program):
    def run(self, inputs: Tensors) -> Tensors:
        graph, pixels = self.graphs["model"], inputs["pixel_values"]
        name, shape = next(iter(graph.inputs.items()))
        if shape and shape[-1] == pixels.shape[1] != shape[1]:  # As TensorFlow exports a model.
            pixels = pixels.transpose(0, 2, 3, 1)
        batch = graph.padded_size(name, 0, 1, ())
        outputs = graph({name: pixels if batch == 1 else pixels.repeat(batch, 0)})
        # Some exports give the class's index first, and the scores after it.
        scores = (it for it in outputs.values() if it.size > batch)
        logits = outputs.get("logits", next(scores, next(iter(outputs.values()))))
        return {"logits": logits.reshape(batch, -1)[0].astype(np.float32)}


class SourceClassifier(SourceModel):
    def __init__(self, folder: str, options: Options) -> None:
        super().__init__(folder, options)
        self._processor, self._model = PictureProcessor(folder, options), _load(folder)

    def answer(self, sample: Tensors) -> Tensors:
        import torch

        pixels = torch.from_numpy(self._processor.prepare(sample)["pixel_values"])
        with torch.no_grad():
            return {"logits": self._model(pixel_values=pixels).logits[0].numpy()}


def classifier_parts(folder: str, options: Options) -> dict[str, TorchPart]:
    import torch

    from ..pytorch.model import whole_model

    prepare = PictureProcessor(folder, options).prepare
    pixels, other = (
        prepare({"picture": np.zeros((*size, 3), np.uint8)})["pixel_values"]
        for size in ((224, 224), (96, 160))
    )
    # Some processors keep the picture's size or its aspect ratio.
    free = {} if pixels.shape == other.shape else {"pixel_values": {2: "height", 3: "width"}}
    return whole_model(_load(folder), {"pixel_values": torch.from_numpy(pixels)}, ["logits"], free)


def _load(folder: str) -> Any:
    from transformers import AutoModelForImageClassification

    from ..pytorch.model import load_pretrained

    return load_pretrained(AutoModelForImageClassification, folder)
