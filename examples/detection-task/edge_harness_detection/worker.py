"""The task's worker code. Three interpreters import it, so PyTorch is imported where it is used."""

import numpy as np
from edge_worker.inference.parts import Program, SourceModel, TorchPart
from edge_worker.runtimes.tasks.classification import PictureProcessor

OUTPUTS = ["logits", "pred_boxes"]


class Detect(Program):
    """Runs on the route's device."""

    def run(self, inputs):
        outputs = self.graphs["model"](inputs)
        return {name: np.float32(outputs[name][0]) for name in OUTPUTS}


class SourceDetector(SourceModel):
    """The reference: the checkpoint in transformers."""

    def __init__(self, folder, options):
        self.processor, self.model = PictureProcessor(folder, options), load(folder)

    def answer(self, sample):
        import torch

        with torch.no_grad():
            outputs = self.model(torch.from_numpy(self.processor.prepare(sample)["pixel_values"]))
        return {name: outputs[name][0].numpy() for name in OUTPUTS}


def detector_parts(folder, options) -> dict[str, TorchPart]:
    """Describe the one graph that is exported, or that a PyTorch route runs."""
    import torch
    from edge_worker.runtimes.pytorch.model import whole_model

    picture = {"picture": np.zeros((480, 640, 3), np.uint8)}
    pixels = torch.from_numpy(PictureProcessor(folder, options).prepare(picture)["pixel_values"])
    free_axes = {"pixel_values": {2: "height", 3: "width"}}  # The aspect ratio is kept.
    return whole_model(load(folder), {"pixel_values": pixels}, OUTPUTS, free_axes)


def load(folder):
    from edge_worker.runtimes.pytorch.model import load_pretrained
    from transformers import AutoModelForObjectDetection

    return load_pretrained(AutoModelForObjectDetection, folder)
