"""Object detection as a task. A model is scored by how many of the reference's boxes it finds."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge_harness.tasks import Grade, Grader, PictureTask

WORKER = Path(__file__).with_name("worker.py")
MIN_PROBABILITY, MIN_OVERLAP = 0.5, 0.5


class ObjectDetection(PictureTask):
    name = "object-detection"
    program = f"{WORKER}:Detect"
    torch_parts = f"{WORKER}:detector_parts"
    source_model = f"{WORKER}:SourceDetector"
    accuracy_metrics = ("box_f1",)

    def recognises_config(self, config):
        return config.get("architectures") in (
            ["YolosForObjectDetection"],
            ["DetrForObjectDetection"],
        )

    def activation_bytes(self, model):
        """Return a generous bound: four copies of the attention scores between all patches."""
        patches = self.input_pixels(model) // model.size("patch_size", default=32) ** 2
        heads = model.size("num_attention_heads", "encoder_attention_heads", default=12)
        return super().activation_bytes(model) + 4 * 4 * heads * patches**2

    def present(self, answer, model):
        return detections(answer, model.config["id2label"])

    def grader(self, model, data):
        return BoxGrader(model.config["id2label"])


@dataclass
class Detection:
    label: str
    probability: float
    box: list[float]
    """Left, top, right and bottom, as shares of the picture's width and height."""


def detections(answer, names):
    """Return the likely objects, the likeliest first. The last class means "no object"."""
    odds = np.exp(answer["logits"] - answer["logits"].max(1, keepdims=True))
    chances = (odds / odds.sum(1, keepdims=True))[:, :-1]
    centres, sizes = np.split(answer["pred_boxes"], 2, axis=1)
    corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
    found = [
        Detection(names[str(row.argmax())], float(row.max()), box.tolist())
        for row, box in zip(chances, corners, strict=True)
        if row.max() > MIN_PROBABILITY
    ]
    return sorted(found, key=lambda it: -it.probability)


def overlap(a, b):
    """Return the intersection over the union of two detections, or 0 for different classes."""
    boxes = np.array([a.box, b.box])
    both = np.prod(np.maximum(0, boxes[:, 2:].min(0) - boxes[:, :2].max(0)))
    either = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1).sum() - both
    return both / either if a.label == b.label and either else 0


class BoxGrader(Grader):
    score_name, min_accuracy = "F1 of the boxes", 0.9

    def __init__(self, names):
        self.names, self.matched, self.boxes = names, 0, 0

    async def grade(self, sample, answer, expected):
        ours, theirs = detections(answer, self.names), detections(expected, self.names)
        missed = list(theirs)
        for found in ours:
            overlaps = [overlap(found, it) for it in missed]
            if max(overlaps, default=0) >= MIN_OVERLAP:
                del missed[np.argmax(overlaps)]
        matched, boxes = 2 * (len(theirs) - len(missed)), len(ours) + len(theirs)
        self.matched += matched
        self.boxes += boxes
        labels = (", ".join(sorted(it.label for it in each)) for each in (ours, theirs))
        # A picture counts by its boxes, so one in which neither model finds any proves nothing.
        return Grade(matched / boxes if boxes else 1, 1, boxes, *labels)

    def metrics(self):
        return {"box_f1": (self.matched / self.boxes, "higher")}
