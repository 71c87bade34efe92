"""Lint the GitHub workflows, and run the Fleet workflow's commands for two hosts."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.commands import ROOT

FLEET = yaml.safe_load((ROOT / ".github/workflows/fleet.yml").read_text())
HOST = '[hosts.{0}]\nlabels = ["linux"]\nroutes = ["ort-cpu"]\nprofile = "{0}.toml"\n'
QUICK = """
model = '{}'
only = ["startup", "placement"]
benchmarks = "sweep"
prompt-tokens = 16
gen-tokens = 4
concurrency = 1
confirm = 1
poll = 0.05
max-foreign-cpu = 1000
"""


def test_actionlint_passes(built):
    workflows = sorted((ROOT / ".github/workflows").iterdir())
    done = subprocess.run([built("actionlint") / "bin/actionlint", *workflows], capture_output=True)
    assert (done.returncode, len(workflows)) == (0, 2), done.stdout.decode()


def git(*arguments):
    author = ("-c", "user.name=CI", "-c", "user.email=ci@example.invalid")
    return subprocess.check_output(["git", *author, *map(str, arguments)], text=True)


def run_job(job, folder, night, matrix=None):
    """Run a job's commands in a checkout, as a runner would. Return each step's status by name."""
    variables = {
        **os.environ,
        **FLEET["env"],
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GITHUB_OUTPUT": "output",
        "GITHUB_STEP_SUMMARY": "summary",
        "GITHUB_RUN_ID": str(night),
        "GITHUB_RUN_ATTEMPT": "1",
    }
    statuses = {}
    for step in FLEET["jobs"][job]["steps"]:
        if "run" in step and step["name"] != "Install":
            script = re.sub(r"\$\{\{ matrix\.(\w+) }}", lambda it: matrix[it[1]], step["run"])
            command = ["bash", "-e", "-c", script]
            statuses[step["name"]] = subprocess.call(command, cwd=folder, env=variables)
    return statuses


def checkout(name):
    git("clone", "-q", "origin", name)
    return Path(name)


def make_origin(model):
    files = Path("files")
    for name in (".github", "acceptance", "benchmarks"):
        shutil.copytree(ROOT / name, files / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pytest.ini", "conftest.py"):
        shutil.copy(ROOT / name, files)
    (files / FLEET["env"]["HOSTS"]).write_text(HOST.format("left") + HOST.format("right"))
    for host in ("left", "right"):
        (files / f"{host}.toml").write_text(QUICK.format(model))
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "A fleet"]):
        git("-C", files, *step)
    git("clone", "-q", "--bare", files, "origin")


def one_night(night, jobs):
    """Run the hosts' jobs and the last two jobs. Return the status of `compare` and the summary."""
    last = checkout(f"report-{night}")
    for job in jobs:
        host = checkout(f"{job['host']}-{night}")
        assert run_job("host", host, night, job) == {"Acceptance": 0, "Benchmarks": 0}
        assert len(list(host.glob("results/*.xml"))) == 2
        shutil.copytree(host / "results", last / "arrived" / f"host-{job['host']}")
    statuses = run_job("report", last, night)
    assert (statuses["Merge"], statuses["Report"]) == (0, 0)
    assert set(run_job("keep", last, night).values()) == {0}
    return statuses["Compare"], (last / "summary").read_text()


def test_two_hosts_are_merged_compared_and_reported_and_a_silent_one_is_missing(tiny_model):
    make_origin(tiny_model)
    assert run_job("plan", checkout("plan"), 0) == {"List the hosts": 0}
    jobs = json.loads(Path("plan/output").read_text().removeprefix("matrix="))["include"]

    status, summary = one_night(1, jobs)
    assert (status, "left" in summary, "right" in summary) == (0, True, True)
    assert "MISSING" not in summary

    status, summary = one_night(2, [])
    assert (status, summary.count("MISSING")) == (3, 2)

    kept = git("-C", "origin", "ls-tree", "-r", "--name-only", FLEET["env"]["HISTORY_BRANCH"])
    assert kept.split() == ["README.md", "index.html", "runs/1-1.jsonl", "runs/2-1.jsonl"]


def test_no_waiting_run_is_cancelled():
    """By default, a concurrency group keeps only the latest waiting job."""
    assert [it for it in (FLEET, *FLEET["jobs"].values()) if "concurrency" in it] == []


def test_an_offline_host_gets_no_job(monkeypatch, tmp_path):
    shutil.copytree(ROOT / ".github", ".github")
    hosts = (f'[hosts.{it}]\nlabels = ["{it}"]\nroutes = ["ort-cpu"]\n' for it in ("a", "b", "c"))
    Path(FLEET["env"]["HOSTS"]).write_text("".join(hosts))
    runners = [
        {"status": status, "labels": [{"name": "self-hosted"}, {"name": label}]}
        for label, status in (("A", "offline"), ("b", "online"))
    ]
    Path("gh").write_text("#!/bin/sh\n" + "".join(f"echo '{json.dumps(it)}'\n" for it in runners))
    Path("gh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("RUNNERS_TOKEN", "for-the-fake-gh")

    assert run_job("plan", tmp_path, 0) == {"List the hosts": 0}
    jobs = json.loads(Path("output").read_text().removeprefix("matrix="))["include"]
    assert [job["host"] for job in jobs] == ["b", "c"]
