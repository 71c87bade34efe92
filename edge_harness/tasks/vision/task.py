"""Image classification, and what other tasks for pictures share with it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ...models.files import ModelFiles
from ...models.task_model import TaskModel
from ...worker.wire.tensors import Array, Tensors
from ..inference.accuracy import Grader
from ..inference.data import Dataset, SampleFolder
from ..inference.task import InferenceTask
from ..outputs import OutputCheck
from ..outputs.bounds import FLOAT32_DB
from .classes import ClassNames, TopOneGrader, find_labels
from .pictures import BUILT_IN_PICTURES, LARGEST_SIZE, picture_folder, picture_sample

_WORKER = "tasks.classification"
_ROUNDED_SUM = 0.05  # How far rounding to 8 bits may take the sum of probabilities from 1.
_LEAST_PRECISE = 1e-30  # Smaller probabilities may have underflowed.
_BYTES_PER_INPUT_PIXEL = 400
_MATRIX_COPIES, _FILTER_COPIES = 1.0, 1.7  # ONNX Runtime reorders a convolution's filters too.
_BYTES_PER_PHOTO_PIXEL = 10  # The processor holds the photo as an array and as Pillow's image.


class PictureTask(InferenceTask):
    """A task whose sample is a picture, which the model's own image processor prepares."""

    takes = "a picture"
    processor = f"{_WORKER}:PictureProcessor"
    config_files = ("preprocessor_config.json",)
    built_in_data = BUILT_IN_PICTURES

    def options(self, files: ModelFiles, source: ModelFiles | None) -> dict[str, Any]:
        configs = (it.optional_json("config.json") for it in (files, source) if it)
        return {"channels": next((it["num_channels"] for it in configs if "num_channels" in it), 3)}

    def activation_bytes(self, model: TaskModel) -> int:
        return self.input_pixels(model) * _BYTES_PER_INPUT_PIXEL

    def input_pixels(self, model: TaskModel) -> int:
        """Return the most pixels that the graph's input has, by the processor's config."""
        config = model.configs.optional_json("preprocessor_config.json")
        sizes = (config.get("size"), config.get("crop_size"))
        sides = chain(*(it.values() if isinstance(it, dict) else [it] for it in sizes))
        return max((side for side in sides if isinstance(side, int)), default=224) ** 2

    def load_bytes(self, model: TaskModel, weights: int) -> int:
        is_plain_transformer = "num_attention_heads" in model.config
        return int(weights * (_MATRIX_COPIES if is_plain_transformer else _FILTER_COPIES))

    def processor_bytes(self, model: TaskModel) -> int:
        return super().processor_bytes(model) + math.prod(LARGEST_SIZE) * _BYTES_PER_PHOTO_PIXEL

    def open_data(self, path: Path, model: TaskModel) -> SampleFolder:
        return picture_folder(path)

    def to_sample(self, value: Any) -> Tensors:
        return picture_sample(value)

    def largest_samples(self, model: TaskModel) -> list[Tensors]:
        return [{"picture": np.full((*LARGEST_SIZE, 3), 128, np.uint8)}]


@dataclass(frozen=True)
class Classification:
    """A classifier's answer."""

    label: str
    index: int
    score: float
    """The class's probability."""
    logits: Array

    def __str__(self) -> str:
        return f"{self.label} ({self.score:.1%})"


class ImageClassification(PictureTask):
    name = "image-classification"
    gives = "text"
    program = f"{_WORKER}:Classify"
    torch_parts = f"{_WORKER}:classifier_parts"
    source_model = f"{_WORKER}:SourceClassifier"
    accuracy_metrics = ("top1_accuracy", "top1_agreement")

    def recognises_config(self, config: Mapping[str, Any]) -> bool:
        return "ForImageClassification" in str(config.get("architectures"))

    def open_data(self, path: Path, model: TaskModel) -> SampleFolder:
        data = super().open_data(path, model)
        find_labels(data, ClassNames(model.config))
        return data

    def present(self, answer: Tensors, model: TaskModel) -> Classification:
        logits = answer["logits"]
        index = int(logits.argmax())
        score = float(_probabilities(logits)[index])
        return Classification(ClassNames(model.config).name(index), index, score, logits)

    def check_answer(self, answer: Tensors, expected: Tensors, min_db: float) -> list[OutputCheck]:
        """Compare the probabilities if only one of the two models ends in a softmax."""
        both = answer["logits"], expected["logits"]
        if _are_probabilities(both[0]) != _are_probabilities(both[1]):
            scores = [_probabilities(it) for it in both]
            # A confident top class hides errors in the others. Logarithms show them, in float32.
            if min_db >= FLOAT32_DB and min(it.min() for it in scores) > _LEAST_PRECISE:
                scores = [np.log(it) for it in scores]
            answer, expected = ({"softmax": it} for it in scores)
        return super().check_answer(answer, expected, min_db)

    def pass_on(self, answer: Tensors, model: TaskModel) -> str:
        return self.present(answer, model).label

    def grader(self, model: TaskModel, data: Dataset) -> Grader:
        source = model.source.optional_json("config.json") if model.source else model.config
        return TopOneGrader(ClassNames(model.config), ClassNames(source), data.is_labelled)


def _are_probabilities(scores: Array) -> bool:
    return bool(scores.min() >= 0 and abs(scores.sum() - 1) < _ROUNDED_SUM)


def _probabilities(scores: Array) -> Array:
    if _are_probabilities(scores):
        return scores
    odds = np.exp(scores - scores.max())
    return np.asarray(odds / odds.sum())
