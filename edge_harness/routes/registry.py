"""The routes of all installed backends."""

import logging
from dataclasses import replace
from functools import cache

from ..config.entry_points import instantiate_all
from .route import Route

log = logging.getLogger(__name__)


@cache
def installed_routes() -> dict[str, Route]:
    """Return the routes by name, in the order in which the planner tries them."""
    routes: dict[str, Route] = {}
    for backend in instantiate_all("edge_harness.backends"):
        for route in backend.routes:
            if route.name in routes:
                log.warning("Two backends define the route %s. The first is used.", route.name)
            routes.setdefault(route.name, replace(route, owner=backend))
    return routes
