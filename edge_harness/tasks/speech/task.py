"""What the two speech tasks share."""

from ...errors import Refused
from ...models.task_model import TaskModel
from ...routes.resolve import ResolvedRoute
from ..inference.task import InferenceTask
from .audio import has_speech_extra


class SpeechTask(InferenceTask):
    def check_route(self, route: ResolvedRoute, model: TaskModel) -> None:
        if not has_speech_extra():
            message = f"{self.name} needs soundfile, soxr and jiwer."
            remedy = "Install edge-harness's speech extra."
            raise Refused(route.refusing("route_unavailable", message, remedy))
