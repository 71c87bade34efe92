"""Match the user's labels to a classifier's classes, and score its top-1 answers."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from ...config.values import suggest
from ...errors import BadInput, Unverified
from ...worker.wire.tensors import Tensors
from ..inference.accuracy import Better, Grade, Grader
from ..inference.data import Sample, SampleFolder

log = logging.getLogger(__name__)

_WORDNET_ID = re.compile(r"n\d{8}")
_INDEX = re.compile(r"(0|[1-9][0-9]{0,8})(\.0+)?")  # pandas writes 3.0 if the column has a gap.


class ClassNames:
    """The classes in a config.json. A label is a class's name, one of its synonyms or its index."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        listed, count = config.get("id2label"), config.get("num_labels")
        listed = listed if isinstance(listed, dict) else {}
        self.names = {int(key): str(it) for key, it in listed.items() if str(key).isdecimal()}
        self._count = len(self.names) or (count if isinstance(count, int) and count > 0 else 2)
        whole, synonyms = defaultdict(set), defaultdict(set)
        for index, name in self.names.items():
            whole[_plain(name)].add(index)
            for synonym in name.split(","):
                synonyms[_plain(synonym)].add(index)
        self._indices = {**synonyms, **whole}

    def __len__(self) -> int:
        return self._count

    def name(self, index: int) -> str:
        return self.names.get(index, str(index) if index >= 0 else "NaN")

    def indices(self, label: str) -> set[int]:
        """Return the classes that a label can mean. ImageNet has two that are named "crane"."""
        number = _INDEX.fullmatch(label)
        is_index = number and int(number[1]) < self._count
        return self._indices.get(_plain(label)) or ({int(float(label))} if is_index else set())


def find_labels(data: SampleFolder, classes: ClassNames) -> None:
    """Label the pictures by their subfolders, unless they have metadata. Check every label."""
    if not data.has_metadata:
        data.labels = _labels_from_folders(data, classes)
    for label in sorted({*data.labels.values()}):
        if not classes.indices(label):
            near = suggest(label, classes.names.values()) if len(classes) <= 20 else ""
            raise BadInput(
                f'The label "{label}" in --data {data.folder} is not a class of the model. Use a '
                f"name from id2label in its config.json, or an index below {len(classes)}. {near}"
            )


def _labels_from_folders(data: SampleFolder, classes: ClassNames) -> dict[str, str]:
    @cache
    def label_of(folder: str) -> str:
        """Return the innermost folder that names a class, as in test/cat/ and cat/1/."""
        parts = folder.split("/")[::-1]
        return min(filter(classes.indices, parts), key=str.isdecimal, default=parts[0])

    labels = {name: label_of(name.rpartition("/")[0]) for name in data.names if "/" in name}
    found = sorted({*labels.values()})
    if len(found) == len(classes) and all(map(_WORDNET_ID.fullmatch, found)):
        index_of = {it: str(index) for index, it in enumerate(found)}  # ImageNet's own order.
        return {name: index_of[label] for name, label in labels.items()}
    if any(map(classes.indices, found)):
        return labels
    if found:
        log.warning("No subfolder of --data is named after a class, so there are no labels.")
    return {}


def _plain(name: str) -> str:
    """Return a name without the case and punctuation that a folder's name may lack."""
    name = unicodedata.normalize("NFC", name).casefold()
    return re.sub(r"[\s_/\\:,.'-]+", " ", name).strip()


class TopOneGrader(Grader):
    def __init__(self, classes: ClassNames, source: ClassNames, is_labelled: bool) -> None:
        self._classes, self._source, self._is_labelled = classes, source, is_labelled
        self.score_name = "top-1 accuracy" if is_labelled else "top-1 agreement"
        self.min_accuracy = 0.99 if is_labelled else 0.9
        self._count = self._right = self._agreed = 0

    async def grade(self, sample: Sample, answer: Tensors, expected: Tensors) -> Grade:
        if expected["logits"].size < 2:
            raise Unverified("The reference gives one score, so there is no top class to compare.")
        ours, theirs = _top_class(answer), _top_class(expected)
        agrees = is_right = ours == theirs
        reference_is_right = True
        if sample.label is not None:
            wanted = self._classes.indices(sample.label)
            is_right = ours in wanted
            reference_is_right = theirs in (self._source.indices(sample.label) or wanted)
        self._count += 1
        self._right += is_right
        self._agreed += agrees
        names = self._classes.name(ours), self._classes.name(theirs)
        return Grade(float(is_right), float(reference_is_right), 1, *names)

    def metrics(self) -> dict[str, tuple[float, Better]]:
        counts = {"top1_accuracy": self._right} if self._is_labelled else {}
        counts["top1_agreement"] = self._agreed
        return {name: (count / self._count, "higher") for name, count in counts.items()}


def _top_class(answer: Tensors) -> int:
    return -1 if np.isnan(answer["logits"]).any() else int(answer["logits"].argmax())
