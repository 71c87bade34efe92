"""One folder for each kind of model, and the names needed to write a new task.

The names load on first use, so that one task's module does not import all the others.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..models.task_model import TaskModel as TaskModel
    from .checks import ParityCheck as ParityCheck
    from .checks import PlacementCheck as PlacementCheck
    from .inference.accuracy import Grade as Grade
    from .inference.accuracy import Grader as Grader
    from .inference.data import Dataset as Dataset
    from .inference.data import Sample as Sample
    from .inference.data import SampleFolder as SampleFolder
    from .inference.data import TextLines as TextLines
    from .inference.data import text_sample as text_sample
    from .inference.task import InferenceTask as InferenceTask
    from .outputs import OutputCheck as OutputCheck
    from .outputs import check_outputs as check_outputs
    from .speech.audio import Recordings as Recordings
    from .speech.audio import audio_sample as audio_sample
    from .task import Case as Case
    from .task import Task as Task
    from .vision.task import PictureTask as PictureTask

_NAMES_IN = {
    "..models.task_model": ("TaskModel",),
    ".checks": ("ParityCheck", "PlacementCheck"),
    ".inference.accuracy": ("Grade", "Grader"),
    ".inference.data": ("Dataset", "Sample", "SampleFolder", "TextLines", "text_sample"),
    ".inference.task": ("InferenceTask",),
    ".outputs": ("OutputCheck", "check_outputs"),
    ".speech.audio": ("Recordings", "audio_sample"),
    ".task": ("Case", "Task"),
    ".vision.task": ("PictureTask",),
}
_MODULE_OF = {name: module for module, names in _NAMES_IN.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name], __name__), name)
