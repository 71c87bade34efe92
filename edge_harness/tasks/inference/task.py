"""The base class of the tasks whose models answer samples, such as pictures, texts or audio."""

from ...planning.plan import Plan
from ...planning.target import Target
from ...routes.resolve import ResolvedRoute
from ..task import Case
from .case import InferenceCase
from .hooks import InferenceHooks, Timeline
from .planning import plan_model

__all__ = ["InferenceTask", "Timeline"]


class InferenceTask(InferenceHooks):
    """A task that gets export, quantisation, planning, criteria and benchmarks from the harness."""

    def case(self, route: ResolvedRoute) -> Case:
        return InferenceCase(self, route)

    def plan(self, route: ResolvedRoute, target: Target) -> Plan:
        return plan_model(self, route, target)[0]
