"""pytest, run as users run it: in this checkout, and in a repository of their own."""

import textwrap
from pathlib import Path

import pytest

from ..support.commands import ROOT, read_history, run_pytest

CRASH_AFTER_THE_LAST_CALL = """
import os, signal, time
def test_it(edge_engine):
    os.kill(edge_engine.worker.pid, signal.SIGTERM)
    while edge_engine.worker.is_usable:
        time.sleep(0.01)
"""


@pytest.fixture
def in_checkout(tmp_path):
    Path("empty.toml").touch()
    files = [
        f"--edge-history={tmp_path}/edge-history.jsonl",
        f"--edge-host-profile={tmp_path}/empty.toml",
    ]
    return lambda *arguments: run_pytest(*files, *arguments, cwd=ROOT)


@pytest.fixture
def own_tests(tiny_model):
    Path("edge-harness.toml").write_text(f"model = '{tiny_model}'")

    def run(source, *arguments):
        Path("test_mine.py").write_text("import pytest\n" + textwrap.dedent(source))
        return run_pytest(*arguments)

    return run


@pytest.fixture
def no_npu(monkeypatch, tmp_path):
    monkeypatch.setenv("EDGE_HARNESS_PYTHON_ORT_VITISAI", "absent")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.mark.usefixtures("no_npu")
@pytest.mark.parametrize(("options", "status"), [([], 0), (["--require-route"], 1)])
def test_a_missing_route_skips_everything_with_the_reason(in_checkout, options, status):
    ran = in_checkout("-m", "m0", "--route", "ort-vitisai", *options)

    assert (ran.status, ran.last_line) == (status, "ort-vitisai: NOT RUN")
    *criteria, closing = read_history()
    assert [record["outcome"] for record in criteria] == ["skipped"] * 6
    assert all(record["reason"] and record["reason"] in ran.stdout for record in criteria)
    assert (closing["kind"], closing["evidence"]["verdict"]) == ("run", "NOT RUN")
    downloaded = {path.name for path in Path("hub").glob("*/snapshots/*/*")}
    assert downloaded <= {"config.json"}  # It shows the model's task.


@pytest.mark.parametrize(
    ("options", "status"),
    [
        (["-m", "placement"], 0),
        (["-m", "placement", "--require-route"], 1),
        (["--edge-only", "placement", "--require-route"], 0),
        (["--edge-only", "placement,memory", "-k", "test_placement", "--require-route"], 1),
    ],
)
def test_a_partial_run_is_incomplete(in_checkout, tiny_model, options, status):
    ran = in_checkout("--edge-model", tiny_model, *options)
    assert ran.status == status
    assert ran.last_line.startswith("ort-cpu: INCOMPLETE on cpu")
    assert [record["name"] for record in read_history()] == ["placement", "acceptance"]


def test_bare_pytest_collects_the_acceptance_alone_even_with_an_outside_path(
    in_checkout, tiny_model
):
    ran = in_checkout("--collect-only", "-q", "--edge-model", tiny_model)
    assert "\n6 tests collected" in ran.stdout
    assert not Path("edge-history.jsonl").exists()


def test_a_users_own_criterion_runs_on_each_route_and_is_recorded(own_tests, monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "hunter2hunter2")
    with Path("edge-harness.toml").open("a") as profile:
        profile.write("\n[routes.twin]\nbase = 'ort-cpu'\nenv = { HF_TOKEN = 'hf_abcdefgh' }")
    source = """
        import os
        from edge_harness.planning.ledger import LEDGER

        async def test_speaks(edge_engine, edge_record):
            stream = await edge_engine.submit("Hello", max_tokens=4, ignore_eos=True)
            await stream.finish()
            edge_record(stream.usage, summary="spoke", note=os.environ["MY_SERVICE_TOKEN"])
            assert len(LEDGER.reservations) == 1

        @pytest.mark.edge_benchmark
        @pytest.mark.parametrize("size", [3])
        def test_speed(edge_record, size):
            edge_record.metric("rate", [1, 2], unit="tok/s", better="higher")
    """
    labels = ("--edge-label", "image=v7", "--edge-label", "api-key=abc", "--edge-host", "lab-01")
    ran = own_tests(source, "--route", "ort-cpu,twin", *labels)

    assert ran.status == 0
    records = read_history()
    assert [(record["route"], record["name"]) for record in records] == [
        (route, name)
        for route in ("ort-cpu", "twin")
        for name in ("mine.speaks", "acceptance", "speed", "benchmarks")
    ]
    speaks, acceptance, speed, benchmarks = records[:4]
    assert (speaks["host"], speaks["evidence"]["completion_tokens"]) == ("lab-01", 4)
    assert speaks["environment"]["labels"]["image"] == "v7"
    assert (speed["params"]["size"], speed["metrics"]["rate"]["values"]) == (3, [1, 2])
    assert [run["evidence"]["verdict"] for run in (acceptance, benchmarks)] == [
        "INCOMPLETE",
        "PASS",
    ]
    written = Path("edge-history.jsonl").read_text()
    assert not any(secret in written for secret in ("hunter2", "hf_abcdefgh", "=abc", '"abc"'))


@pytest.mark.parametrize(
    ("source", "outcome"),
    [
        ("def test_it(edge_route): raise KeyError('broke')", "error"),
        ("@pytest.mark.xfail\ndef test_it(edge_route): assert False", "failed"),
        ("@pytest.fixture\ndef f():\n yield\n 1 / 0\ndef test_it(edge_route, f): pass", "error"),
        (CRASH_AFTER_THE_LAST_CALL, "failed"),
    ],
    ids=["broken", "xfail", "teardown", "idle crash"],
)
def test_no_kind_of_failure_escapes_the_verdict(own_tests, source, outcome):
    ran = own_tests(source)
    assert (ran.status, ran.last_line.removesuffix(" on cpu")) == (1, "ort-cpu: FAIL")
    assert read_history()[0]["outcome"] == outcome


def test_no_form_of_xfail_passes(own_tests):
    source = """
        def test_called(edge_route): pytest.xfail("known")

        @pytest.mark.xfail(raises=KeyError, strict=True)
        def test_marked(edge_route): raise KeyError("known")
    """
    ran = own_tests(source)
    assert (ran.status, ran.last_line) == (1, "ort-cpu: FAIL")
    assert [record["outcome"] for record in read_history()] == ["skipped", "error", "failed"]


def test_an_interrupted_run_has_no_closing_record(own_tests):
    ran = own_tests("def test_a(edge_route): pass\ndef test_b(edge_route): raise KeyboardInterrupt")
    assert (ran.status, ran.last_line) == (2, "ort-cpu: INCOMPLETE")
    assert [record["name"] for record in read_history()] == ["mine.a"]


def test_in_an_unrelated_run_the_plugin_does_nothing(tmp_path):
    Path("edge-harness.toml").write_text("not even [TOML")
    Path("test_other.py").write_text("def test_sum(): assert 1 + 1 == 2")
    ran = run_pytest("-q")

    assert ran.status == 0
    assert ran.last_line.startswith("1 passed")
    assert not list(tmp_path.glob("edge-history*"))


def test_require_route_fails_a_run_that_proves_nothing(own_tests):
    assert own_tests("def test_sum(): pass", "--require-route").status == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-n", "2"], "refuses -n"),
        (["--route", "ort-cup"], 'Did you mean "ort-cpu"'),
        (["--edge-threads", "many"], "--edge-threads must be"),
        (["--edge-only", "party"], 'Did you mean "parity"'),
        (["--edge-history=."], "Cannot write the history"),
    ],
)
def test_a_run_that_cannot_be_trusted_is_refused(own_tests, options, message):
    ran = own_tests("def test_it(edge_route): pass", *options)
    assert ran.status != 0
    assert message in ran.stdout + ran.stderr
    assert "Traceback" not in ran.stdout + ran.stderr
    assert not Path("edge-history.jsonl").exists()


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        ("pytest.importorskip('absent')\ndef test_knowledge_plan(): pass", "PASS"),
        ("pytest.importorskip('absent')\ndef test_it(edge_route): assert False", "INCOMPLETE"),
        ("import absent", "INCOMPLETE"),
    ],
    ids=["unrelated", "skipped", "broken"],
)
def test_a_file_that_was_not_collected_is_not_passed_over(own_tests, other, verdict):
    Path("test_other.py").write_text(f"import pytest\n{other}")
    ran = own_tests("def test_it(edge_window): pass", "--continue-on-collection-errors")
    assert ran.last_line == f"ort-cpu benchmarks: {verdict}"


def test_a_deselected_test_in_the_scope_does_not_pass(own_tests):
    source = """
        pytestmark = pytest.mark.soak
        def test_ok(edge_route): pass
        def test_bad(edge_route): assert False
    """
    ran = own_tests(source, "--edge-only", "soak", "--require-route", "-k", "test_ok")

    assert (ran.status, ran.last_line.endswith("did not pass")) == (1, True)
    assert "mine.bad" in read_history()[-1]["evidence"]["deselected"]


def test_a_routes_teardown_is_its_own_and_records_stay_in_their_file(own_tests):
    with Path("edge-harness.toml").open("a") as profile:
        profile.write("\n[routes.twin]\nbase = 'ort-cpu'")
    source = """
        import os
        @pytest.fixture(scope="session")
        def log(edge_route, tmp_path_factory):
            os.chdir(tmp_path_factory.mktemp("elsewhere"))
            yield
            assert edge_route.name == "twin"
        def test_it(log): pass
    """
    own_tests(source, "--route", "ort-cpu,twin")

    outcomes = {it["route"]: it["outcome"] for it in read_history() if it["kind"] == "criterion"}
    assert outcomes == {"ort-cpu": "failed", "twin": "passed"}


def test_each_benchmark_has_a_series_of_its_own_in_every_run(own_tests):
    source = """
        class TestShort:
            @pytest.mark.parametrize("how", [lambda: 1], ids=["relu"])
            def test_it(self, edge_window, how): pass
        def test_it(edge_window, edge_record):
            edge_record.metric("rate", [1], unit=None, better="higher")
    """
    own_tests(source)
    short, plain, _ = read_history()
    assert (short["name"], short["params"]["how"]) == ("TestShort.it", "ort-cpu-relu")
    assert (plain["name"], plain["outcome"]) == ("it", "error")

    Path("test_other.py").write_text("def test_it(edge_window): pass")
    own_tests(source)
    files = [record["params"].get("file") for record in read_history()[3:6]]
    assert files == [None, "test_mine.py", "test_other.py"]


def test_the_six_criteria_join_a_users_own(own_tests):
    Path("test_memory.py").touch()
    ran = own_tests("def test_it(edge_route): pass", "--edge-with-criteria", "-k", "mine or memory")
    assert ran.status == 0
    assert [record["name"] for record in read_history()] == ["mine.it", "memory", "acceptance"]


def test_a_project_that_makes_warnings_errors_is_not_broken(own_tests):
    Path("pytest.ini").write_text("[pytest]\nfilterwarnings = error")
    assert own_tests("def test_it(): pass").status == 0


def test_a_series_does_not_depend_on_the_tests_beside_it(own_tests):
    source = "def test_planned(edge_plan): pass\ndef test_alone(edge_route): pass"
    own_tests(source)
    own_tests(source, "-k", "alone")

    beside, alone = (it["params"] for it in read_history() if it["name"] == "mine.alone")
    assert beside == alone
