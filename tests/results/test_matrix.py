"""The matrix file. integration/test_workflows.py plays the workflow that reads it."""

from pathlib import Path

import pytest

from edge_harness.results.matrix import load_matrix
from edge_harness.routes.table import load_config

from ..support.commands import ROOT, harness
from ..support.histories import acceptance, grid, sweeps, write

HOST = '[hosts.lab-01]\nlabels = ["Windows"]\nroutes = ["ort-cpu"]\n'


def with_matrix(text, *command):
    Path("hosts.toml").write_text(text)
    return harness(*command, "hosts.toml")


def test_the_committed_matrix_names_real_routes_and_profiles():
    hosts = load_matrix(ROOT / ".github/edge-hosts.toml").hosts
    assert hosts
    for host in hosts.values():
        given = {"route": host.routes, "host_profile": host.profile and ROOT / host.profile}
        assert load_config(given).selected_routes() == tuple(host.routes)


def test_a_host_becomes_a_self_hosted_job():
    assert with_matrix(HOST + 'profile = "p/a.toml"', "matrix").json["include"] == [
        {
            "host": "lab-01",
            "labels": ["self-hosted", "Windows"],
            "routes": "ort-cpu",
            "python": "python",
            "options": '"--edge-host=lab-01" "--edge-host-profile=p/a.toml"',
        }
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (HOST + 'profile = "$(id)"', "$.profile"),
        (HOST.replace("lab-01", '"a b"'), "[hosts.a b]"),
        (HOST.replace("routes", "route"), "unknown field `route`"),
        (HOST.replace('"ort-cpu"', ""), "$.routes"),
        ("", "`hosts`"),
    ],
)
def test_a_mistake_is_named(text, said):
    ran = with_matrix(text, "matrix")
    assert ran.status == 2
    assert said in ran.json["error"]["message"]


@pytest.mark.parametrize(("sender", "status"), [("lab-01", 0), ("another", 3)])
def test_an_old_pass_does_not_cover_for_a_host_that_sent_nothing(sender, status):
    write(acceptance(0))
    sent = ("--sent", write(acceptance(1, host=sender), "sent.jsonl"), "--matrix")

    assert with_matrix(HOST, "compare", *sent).status == status
    headline = with_matrix(HOST, "report", *sent).json["headline"]
    assert headline.startswith("0 of 1 route passes, 1 missing" if status else "1 of 1 route")


def test_the_matrix_accepts_levels_and_drops_unlisted_hosts():
    write(sweeps(100, 10, 10) + sweeps(100, 10, host="retired"))
    assert with_matrix(HOST, "compare", "--matrix").status == 3
    assert with_matrix(HOST + 'baselines = ["run-1"]', "compare", "--matrix").status == 0


def test_an_old_benchmark_does_not_replace_one_that_was_not_sent():
    write(sweeps(100, 100) + acceptance(5))
    sent = ("--sent", write(acceptance(5), "sent.jsonl"), "--matrix")
    assert with_matrix(HOST, "compare", *sent).json["comparisons"] == []
    assert "benchmarks are incomplete" in with_matrix(HOST, "report", *sent).json["headline"]


def test_benchmarks_do_not_cover_for_an_acceptance_that_was_not_sent():
    write(acceptance(0))
    sent = ("--sent", write(grid(30, 100), "sent.jsonl"), "--matrix")

    assert with_matrix(HOST, "compare", *sent).status == 3
    assert with_matrix(HOST, "report", *sent).json["headline"].startswith("0 of 1")


def test_a_pass_with_a_later_date_does_not_hide_the_failure_that_was_sent():
    write(acceptance(0) + acceptance(900))
    failure = acceptance(1, "FAIL", {"parity": {"outcome": "failed"}})
    sent = ("--sent", write(failure, "sent.jsonl"), "--matrix")

    assert with_matrix(HOST, "compare", *sent).status == 3
    assert with_matrix(HOST, "report", *sent).json["headline"].startswith("0 of 1")


def test_a_baseline_that_was_never_kept_accepts_nothing_and_stops_nothing():
    write(sweeps(100, 10))
    ran = with_matrix(HOST + 'baselines = ["of-a-pull-request"]', "compare", "--matrix")
    assert ran.status == 3
    assert "is ignored" in ran.stderr


def test_one_hosts_damaged_file_does_not_keep_the_others_out():
    Path("arrived").mkdir()
    Path("arrived/a.jsonl").write_text('{"schema": 1, "kind": "crit')
    write(sweeps(100), "arrived/b.jsonl")

    assert harness("history", "merge", "arrived/a.jsonl").status == 2
    assert harness("history", "merge", "arrived").json["added"] == 1


def test_a_merge_never_adds_to_a_file_that_is_no_history():
    Path("results.json").write_text("{}")
    assert harness("history", "merge", write(sweeps(1)), "--history", "results.json").status == 2
    assert Path("results.json").read_text() == "{}"
