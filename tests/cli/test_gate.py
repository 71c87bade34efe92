import sys

import pytest

from ..backends.server.test_metrics import vllm_page
from ..support.commands import harness, harness_process
from ..support.fake_server import FakeServer
from ..support.signals import QUICK, busy_loop


@pytest.fixture
def server():
    with FakeServer(first_token_s=0) as fake:
        yield fake


def gate(server, *options, code=None):
    command = ("--", sys.executable, "-S", "-c", code) if code else ()
    arguments = ("--metrics-url", server.url, "--signals", "server", *QUICK, *options)
    return harness_with_json_first("gate", *arguments, *command)


def harness_with_json_first(name, *arguments):
    """What follows `--` is the command's, even the `--json` that `harness` adds."""
    return harness(name, "--json", "-", *arguments)


def asking(server):
    url = f"{server.url}/v1/completions"
    return (
        f"import urllib.request as r; r.build_opener(r.ProxyHandler({{}})).open({url!r}, b'{{}}')"
    )


@pytest.mark.parametrize(
    ("code", "status", "command_status"), [(None, 0, None), ("pass", 0, 0), ("1 / 0", 3, 1)]
)
def test_a_clean_window_passes_if_the_command_does(server, code, status, command_status):
    ran = gate(server, code=code)
    assert (ran.status, ran.json["command_status"]) == (status, command_status)
    assert (ran.json["window"]["clean"], ran.json["window"]["reasons"]) == (True, [])


@pytest.mark.parametrize(("options", "status"), [([], 3), (["--entry-only"], 0)])
def test_a_request_during_the_command_fails_unless_entry_only(server, options, status):
    ran = gate(server, *options, code=asking(server))
    assert (ran.status, ran.json["command_status"]) == (status, 0)
    assert ran.json["window"]["reasons"] == ["server: 1 token generated for other clients"] * bool(
        status
    )
    assert ran.json["window"]["entry_only"] == bool(options)


def test_speculation_is_given_for_the_commands_requests(server):
    class Pages(list):
        def append(self, _):
            server.page = vllm_page(generated=348, drafts=8)

    server.page, server.requests = vllm_page(), Pages()
    seen = gate(server, "--entry-only", code=asking(server)).json["speculative"]
    assert (seen["drafts"], seen["acceptance_length"], seen["acceptance_rate"]) == (8, 3.25, 0.75)


@pytest.mark.parametrize(
    ("traits", "words"),
    [
        ({"page": vllm_page(running=2, waiting=3)}, "2 running, 3 waiting"),
        ({"page": "up 1"}, "vllm:num_requests_running"),
        ({"faults": {"no_metrics"}}, "--signals cpu,gpu"),
    ],
)
def test_without_a_window_the_command_never_starts(server, tmp_path, traits, words):
    vars(server).update(traits)
    ran = gate(server, "--window-timeout", "2", code="open('ran', 'w')")
    assert (ran.status, list(tmp_path.glob("ran"))) == (2, [])
    assert words in ran.json["error"]["message"]


def test_a_command_that_is_not_there_is_refused_before_the_wait():
    ran = harness_with_json_first("gate", "--poll", "3600", "--", "no-such-program")
    assert (ran.status, ran.json["error"]["code"]) == (2, "bad_input")


def test_a_busy_loop_keeps_the_window_shut_and_is_left_running():
    with busy_loop() as loop:
        options = ("--max-foreign-cpu", "0", "--poll", "0.2", "--confirm", "2")
        ran = harness_process("gate", "--signals", "cpu", *options, "--window-timeout", "3")
        assert loop.poll() is None
    assert (ran.status, ran.json["window"]["clean"]) == (2, False)
    assert "Waiting for a clean window: cpu: other processes used" in ran.stderr


@pytest.mark.parametrize("has_counters", [True, False])
def test_a_page_without_counters_is_only_partly_watched(server, has_counters):
    gauges = "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n"
    server.page = None if has_counters else gauges
    assert ("server counters" in gate(server).json["window"]["unwatched"]) != has_counters
