"""One route's run: the plan, the engine and the generations that its criteria share."""

import os
import re
from dataclasses import replace
from functools import cached_property

from ...backends.server.session import ServerEngine
from ...errors import BadInput, HarnessError, Refused, Unverified
from ...models.model import read_model
from ...planning.plan import Plan
from ...planning.planner import make_plan, text_obstacle
from ...routes.resolve import ResolvedRoute
from ...sessions.placement import Placement
from ...sessions.text import Engine, TextEngine, load_engine
from .probe import ProbePart, run_probe
from .prompts import Generations, generate_all

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")  # One that is out of reach is only unverified.
_SEQUENCES = 2  # Cancellation needs a request beside the one that it cancels.


class Trial:
    def __init__(self, route: ResolvedRoute) -> None:
        self.route = route
        self.worker_versions: dict[str, str] = route.server.versions if route.server else {}
        self.observed_device: str | None = None
        self.loaded_dtype: str | None = None
        self.why_no_probe: str | None = None
        self._engine: Engine | None = None
        self._generations: Generations | None = None
        self._probe: list[ProbePart] | None = None
        self._load_failed = self._generation_failed = False

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.route, _SEQUENCES)

    @property
    def dtype(self) -> str | None:
        """The type that it runs in, or would have. None until a plan has read the model."""
        if (asked := self.route.settings.dtype) != "auto":
            return asked
        if self.route.spec.backend == "server":
            return self.route.spec.dtypes[0]
        return self.plan.dtype if "plan" in vars(self) else None

    @property
    def runs_text(self) -> bool:
        """False where only the probe can be judged."""
        return bool(self.route.server) or text_obstacle(self.route) is None

    def check_settings(self) -> None:
        """A mistyped option is bad input, found before the run. It is no verdict on the route."""
        self.plan  # noqa: B018 - planning checks the model's options
        reference = self.route.settings.reference
        try:
            if reference and (os.path.lexists(reference) or not _HUB_ID.fullmatch(reference)):
                read_model(reference)
        except Refused as refused:
            raise BadInput(f"--reference: {refused.refusals[0].message}") from None

    def plan_without(self, device_kind: str) -> Plan:
        settings = replace(self.route.settings, mask=(*self.route.settings.mask, device_kind))
        return make_plan(replace(self.route, settings=settings), _SEQUENCES)

    async def engine(self) -> Engine:
        """The loaded model. It is loaded again if an earlier test closed it or lost its worker."""
        if self._engine and _is_usable(self._engine):
            return self._engine
        await self.close()
        if not self.runs_text and (obstacle := text_obstacle(self.route)):
            raise Unverified(f"{obstacle.message} {obstacle.remedy}")
        if self._load_failed:
            raise Unverified("The model did not load, as an earlier test reported.")
        try:
            self._engine = await load_engine(self.plan)
        except HarnessError:
            self._load_failed = True
            raise
        self.loaded_dtype = self.plan.dtype
        if isinstance(self._engine, ServerEngine):
            self.observed_device = str(self._engine.server)
        else:
            self.worker_versions = self._engine.worker.versions
            self.observed_device = _describe_device(self.route, [self._engine.placement])
        return self._engine

    async def generations(self) -> Generations:
        """The twelve prompts' tokens, generated once."""
        if self._generation_failed:
            raise Unverified("The prompts did not finish, as an earlier test reported.")
        if self._generations is None:
            engine = await self.engine()
            try:
                self._generations = await generate_all(engine, self.route.settings.max_tokens)
            except HarnessError:
                self._generation_failed = True
                raise
        return self._generations

    async def probe(self) -> list[ProbePart]:
        """The probe's parts, run once. Where the decoder itself runs, it may do without."""
        if self._probe is None:
            try:
                self._probe = await run_probe(self.route, self.runs_text)
            except Unverified as error:
                if not self.runs_text:
                    raise
                self._probe, self.why_no_probe = [], str(error)
            if not self.runs_text:
                placements = [part.report.placement for part in self._probe]
                self.observed_device = _describe_device(self.route, placements)
                self.worker_versions = self._probe[0].report.versions
        return self._probe

    async def close(self, blame: bool = True) -> None:
        """Unload the model. With `blame`, a worker that had died unnoticed raises its error."""
        if self._engine:
            await self._engine.close()
            if blame:
                await self.raise_if_lost()

    async def raise_if_lost(self) -> None:
        if isinstance(self._engine, TextEngine):
            await self._engine.worker.raise_if_lost()


def _is_usable(engine: Engine) -> bool:
    return engine.is_usable if isinstance(engine, ServerEngine) else engine.worker.is_usable


def _describe_device(route: ResolvedRoute, placements: list[Placement | None]) -> str | None:
    """Where the work was seen to run, which need not be where the route meant it to."""
    shares = [seen.fraction for seen in placements if seen and seen.fraction is not None]
    if len(shares) < len(placements):
        return None
    if not any(shares):
        return f"cpu, not {route.device}"
    return f"{route.device}" + ("" if min(shares) == 1 else f" for {min(shares):.1%} of the work")
