"""Let a model's task make its plan."""

from ..models.task_config import config_to_infer_from
from ..planning.plan import Plan
from ..planning.target import Target
from ..routes.resolve import ResolvedRoute


def plan_by_task(route: ResolvedRoute, target: Target) -> Plan | None:
    """Return the task's plan, or None for text generation."""
    if not route.settings.task and (not route.spec.backend.graph_family or _is_decoder(route)):
        return None
    from .task import task_of  # Importing the tasks takes longer than planning a decoder does.

    return task_of(route).plan(route, target)


def _is_decoder(route: ResolvedRoute) -> bool:
    return "ForCausalLM" in str(config_to_infer_from(route.settings).get("architectures"))
