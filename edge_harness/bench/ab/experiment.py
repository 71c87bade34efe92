"""Run an A/B test: load both sides, compare their outputs, and measure pairs."""

import contextlib
import logging
import random
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ...errors import BadInput, Refused
from ...gate.gate import Gate
from ...gate.signals.opening import open_signals
from ...gate.signals.signal import Signal
from ...gate.window import DirtyWindow, Window
from ...machine.listeners import find_server_processes
from ...machine.osfiles import Unreadable
from ...routes.table import Config
from ...tasks.outputs import OutputCheck
from ...tasks.workload import Outputs
from .agreement import check_agreement
from .contender import Contender
from .pairing import Pairs, measure_pairs
from .sides import label_of, route_of_side, with_same_lengths

_log = logging.getLogger(__name__)

_MAX_WORKLOADS = 100
_NOT_FOR_AB = (
    *("temperature", "seed", "runs", "benchmarks", "soak_time", "max_concurrency"),
    *("limit", "only", "require_route", "min_accuracy", "hardware"),
)


class Experiment:
    """An A/B test. Its fields are filled in as it runs, so that an error does not lose them."""

    def __init__(
        self,
        shared: Config,
        a: Mapping[str, object],
        b: Mapping[str, object],
        threshold: float,
        max_time: float,
    ) -> None:
        self.settings, self.threshold, self.max_time = shared.settings, threshold, max_time
        a_route, a_config = route_of_side(shared, a, "--a")
        b_route, b_config = route_of_side(shared, b, "--b")
        a_route, b_route = with_same_lengths((a_route, b_route), (a, b))
        self.a, self.b = Contender(label_of(a), a_route), Contender(label_of(b), b_route)
        shared.warn_of_ignored(_ignored_by(self.a, a_config, a), _ignored_by(self.b, b_config, b))
        _require_same_work(self.a, self.b)
        self.pairs = Pairs(
            {
                self.a.key(index, name): better
                for index, workload in enumerate(self.a.workloads)
                for name, (_, better) in workload.metrics.items()
            },
            {name for workload in self.a.workloads for name in workload.explaining},
        )
        self.outputs: list[OutputCheck] = []
        self.window: Window | None = None
        self.earlier_attempts: list[list[str]] = []
        self.has_loaded = self.in_blocks = False
        self._load_order = [self.a, self.b]
        self._server_signals: dict[Contender, Signal] = {}

    async def run(self) -> None:
        try:
            await self._load()
            self.has_loaded = True
            await self._compare_outputs()
            if self.settings.clean_window:
                await self._measure_in_a_clean_window()
            else:
                await self._measure()
        finally:
            await self._unload()

    async def _load(self) -> None:
        _log.info("Loading A: %s", self.a.label)
        await self.a.load()
        _log.info("Loading B: %s", self.b.label)
        try:
            await self.b.load()
        except Refused as refused:
            if refused.code != "budget_exceeds_device":
                raise
            _log.info("Both sides do not fit in memory, so they are loaded in turn.")
            self.in_blocks = True
            await self._unload()
            self.b.plan()

    async def _unload(self) -> None:
        try:
            await self.a.unload()
        finally:
            await self.b.unload()

    async def _compare_outputs(self) -> None:
        outputs: list[list[Outputs]] = []
        for side in (self.a, self.b):
            if self.in_blocks:
                await side.load()
            outputs.append(await side.outputs())
            if self.in_blocks:
                await side.unload()
        least_snr_db = min(it.least_snr_db for it in (*self.a.workloads, *self.b.workloads))
        for a, b in zip(*outputs, strict=True):
            self.outputs += check_agreement(a, b, least_snr_db)

    async def _measure(self) -> None:
        # Numbers are new in each test, and for each side of one server, which may cache a prompt.
        first, second = random.getrandbits(48), random.getrandbits(48)
        is_one_server = _server_of(self.a) is not None and _server_of(self.a) == _server_of(self.b)
        _log.info("Measuring pairs for up to %g s", self.max_time)
        loads_both = not (self.in_blocks or _server_of(self.a) or _server_of(self.b))
        self.pairs = await measure_pairs(
            partial(self._measure_side, self.a, first),
            partial(self._measure_side, self.b, second if is_one_server else first),
            self.pairs.metrics,
            explaining=self.pairs.explaining,
            threshold=self.threshold,
            max_time=self.max_time,
            warm_up=0 if self.in_blocks else self.settings.warmup_runs,
            swap=self._swap_load_order if loads_both else None,
        )

    async def _swap_load_order(self) -> None:
        _log.info("  Reloading both sides in the opposite order")
        await self._unload()
        self._load_order.reverse()
        for side in self._load_order:
            await side.load()

    async def _measure_side(self, side: Contender, first: int, pair: int) -> Mapping[str, float]:
        if self.window and self.window.was_disturbed:
            self.window.raise_if_dirty()
        if not self.in_blocks:
            return await side.measure(first + pair)
        # A block counts as one measurement, because its values share the luck of one load.
        await side.load()
        self._claim_requests(side)
        values = await side.measure_block(first + pair)
        await side.unload()
        return values

    async def _measure_in_a_clean_window(self) -> None:
        with self._start_gate() as gate:
            for attempt in range(1 + self.settings.retries):
                if attempt and self.window:
                    self.earlier_attempts.append(reasons := self.window.reasons)
                    _log.info("The window was dirty, so the test restarts: %s", "; ".join(reasons))
                try:
                    with contextlib.suppress(DirtyWindow), gate.open() as self.window:
                        await self._measure()
                finally:
                    self.window = gate.window
                if not (self.window and self.window.was_disturbed):
                    break
        assert self.window
        self.window.raise_if_dirty(f" in {attempt + 1} attempts" if attempt else "")

    def _start_gate(self) -> Gate:
        """Start a gate that watches both sides' servers, and counts their load as the test's."""
        first, second = (self.a, self.b) if _server_of(self.a) else (self.b, self.a)
        has_two_servers = _server_of(second) not in (None, _server_of(first))
        also_ours: set[int] = set()
        if has_two_servers:
            with contextlib.suppress(Unreadable):
                also_ours = find_server_processes(str(second.route.settings.url))
        settings = first.route.settings
        signals, unwatched = open_signals(settings, bool(_server_of(first)), also_ours)
        if signal := signals.get("server"):
            self._server_signals = dict.fromkeys((first, second), signal)
            if has_two_servers:
                only_server = replace(second.route.settings, signals=("server",))
                signal = open_signals(only_server, True)[0]["server"]
                signals["second server"] = self._server_signals[second] = signal
        self._claim_requests(first)
        self._claim_requests(second)
        return Gate(settings, signals, unwatched)

    def _claim_requests(self, side: Contender) -> None:
        for session in side.sessions if side in self._server_signals else ():
            self._server_signals[side].count_as_ours(session)


def _ignored_by(side: Contender, config: Config, own: Mapping[str, object]) -> Mapping[str, str]:
    """Return the settings that a side ignores, with the reasons. Warn if its own are among them."""
    task = side.case.task
    ignored = dict.fromkeys(task.ignored_settings, f"on a {task.name} model")
    ignored |= config.ignored_on(side.route.name)
    ignored |= dict.fromkeys(own.keys() & _NOT_FOR_AB, "on ab")
    for name in own.keys() & ignored.keys():
        _log.warning("%s has no effect %s.", config.given[name], ignored[name])
    return ignored


def _require_same_work(a: Contender, b: Contender) -> None:
    if a.case.task.name != b.case.task.name:
        raise BadInput(
            f"A is a {a.case.task.name} model, and B is a {b.case.task.name} model. "
            "Give both sides the same kind of model."
        )
    if len(a.workloads) != len(b.workloads) or len(a.workloads) > _MAX_WORKLOADS:
        raise BadInput(
            f"A has {len(a.workloads)} sizes to measure, and B has {len(b.workloads)}. "
            f"Give both sides the same number of lengths or shapes, at most {_MAX_WORKLOADS}."
        )


def _server_of(side: Contender) -> str | None:
    return side.route.settings.url if side.route.spec.backend.is_external else None
