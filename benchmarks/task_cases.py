"""Open a case with other settings than the run's, such as another model."""

from contextlib import asynccontextmanager
from dataclasses import replace

from edge_harness.tasks.task import case_on


@asynccontextmanager
async def case_of(route, **settings):
    case = case_on(replace(route, settings=replace(route.settings, **settings)))
    try:
        yield case
    finally:
        await case.close()
