import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from edge_harness import Refused
from edge_harness.machine.hardware import Pool
from edge_harness.planning.ledger import Ledger


def ledger_of(available):
    return Ledger(lambda name: Pool(name, None, available[name]))


def test_reserved_memory_is_unavailable_until_released():
    ledger = ledger_of({"host_ram": 10})
    first = ledger.reserve("the integrated GPU", {"host_ram": 6}, None)
    with pytest.raises(Refused, match="budget_exceeds_device: the NPU"):
        ledger.reserve("the NPU", {"host_ram": 6}, None)
    first.release()
    first.release()
    assert ledger.free("host_ram") == 10


def test_a_loaded_worker_counts_once_and_other_programs_count_too():
    available = {"host_ram": 10}
    ledger = ledger_of(available)
    ledger.reserve("worker", {"host_ram": 6}, None)
    available["host_ram"] = 5
    assert ledger.free("host_ram") == 4
    available["host_ram"] = 1
    assert ledger.free("host_ram") == 1


def test_a_workers_report_raises_its_promise_and_never_lowers_it():
    ledger = ledger_of({"host_ram": 10})
    reservation = ledger.reserve("worker", {"host_ram": 4}, None)
    reservation.correct("host_ram", 2)
    assert ledger.free("host_ram") == 6
    reservation.correct("host_ram", 7)
    assert ledger.free("host_ram") == 3


def test_a_worker_in_wsl_takes_from_windows_too_and_counts_once_there():
    available = {"host_ram": 8, "windows_ram": 10}
    ledger = ledger_of(available)
    reservation = ledger.reserve("in WSL", {"host_ram": 6}, None)
    assert ledger.free("windows_ram") == 4
    available["windows_ram"] = 5
    reservation.correct("host_ram", 5)
    assert ledger.free("windows_ram") == 4


def test_the_limit_caps_ram_alone_and_an_unknown_pool_has_no_size():
    ledger = ledger_of({"host_ram": 10, "vram:0": 10, "vram:1": None, "windows_ram": None})
    pools = ("host_ram", "vram:0", "vram:1", "windows_ram")
    assert [ledger.free(pool, limit=3) for pool in pools] == [3, 10, None, 3]


SIZES = {"host_ram": 100, "vram:0": 40}


class Workers(RuleBasedStateMachine):
    """Workers take their memory late and in steps, as real ones do, and may die at any time."""

    def __init__(self):
        super().__init__()
        self.used = {}
        self.ledger = Ledger(self.measure)
        self.dead = []

    def measure(self, pool):
        return Pool(pool, None, SIZES[pool] - sum(it[pool] for it in self.used.values()))

    def promised(self, pool):
        return sum(it.pools.get(pool, 0) for it in (*self.used, *self.dead))

    @rule(needs=st.dictionaries(st.sampled_from(list(SIZES)), st.integers(1, 60), min_size=1))
    def reserve(self, needs):
        fits = all(self.promised(pool) + size <= SIZES[pool] for pool, size in needs.items())
        try:
            self.used[self.ledger.reserve("worker", needs, None)] = dict.fromkeys(SIZES, 0)
        except Refused:
            assert not fits
        else:
            assert fits

    @precondition(lambda self: self.used)
    @rule(data=st.data())
    def grow_and_report(self, data):
        reservation = data.draw(st.sampled_from(list(self.used)))
        for pool, size in reservation.pools.items():
            self.used[reservation][pool] = data.draw(st.integers(0, size))
            reservation.correct(pool, self.used[reservation][pool])

    @precondition(lambda self: self.used)
    @rule(data=st.data())
    def die(self, data):
        self.dead.append(data.draw(st.sampled_from(list(self.used))))
        del self.used[self.dead[-1]]

    @precondition(lambda self: self.dead)
    @rule(times=st.integers(1, 2))
    def be_seen_gone(self, times):
        reservation = self.dead.pop(0)
        for _ in range(times):
            reservation.release()

    @invariant()
    def nothing_is_overcommitted_or_leaked(self):
        assert self.ledger.reservations == {*self.used, *self.dead}
        for pool, size in SIZES.items():
            assert self.ledger.free(pool) == size - self.promised(pool) >= 0


TestAnyOrder = Workers.TestCase
TestAnyOrder.settings = settings(max_examples=30, stateful_step_count=20)
