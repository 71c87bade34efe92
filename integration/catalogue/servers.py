"""Faults of a server, on the fake one. Each function runs the command that a user would run."""

from aiohttp import web

from tests.support.commands import harness
from tests.support.fake_server import FakeServer

from .entries import faults_of

fault = faults_of("server")
FAST = {"first_token_s": 0, "tok_s": 1e6, "chunk_tokens": 8, "context": 16384}


def prompts(kind=FakeServer, **traits):
    with kind(**FAST | traits) as server:
        return harness("accept", "--url", server.url, "--only", "prompts")


def cancellation(timeout_s=30, **traits):
    with FakeServer(first_token_s=0, tok_s=200, context=800, **traits) as server:
        only = ("--only", "cancellation", "--cancel-timeout", timeout_s)
        return harness("accept", "--url", server.url, *only)


def sweep(**traits):
    cell = ("--prompt-tokens=512", "--gen-tokens=128", "--concurrency=1", "--benchmarks=sweep")
    with FakeServer(first_token_s=0.1, tok_s=100, **traits) as server:
        return harness("bench", "--url", server.url, *cell, "--runs=2", "--warmup-runs=0")


# Answers


def an_unusual_but_correct_stream():
    return prompts(faults={"role_null", "reasoning", "bare_cr", "only_done"})


@fault(an_unusual_but_correct_stream)
def answers_capped_at_100_tokens():
    return prompts(longest_answer=100)


@fault(an_unusual_but_correct_stream)
def a_connection_dropped_mid_answer():
    return prompts(faults={"drops_connection"})


@fault(an_unusual_but_correct_stream)
def prompts_cut_to_256_tokens():
    return prompts(longest_prompt=256)


@fault(an_unusual_but_correct_stream)
def text_of_replacement_characters():
    return prompts(answer=lambda _, count: [(97, "\N{REPLACEMENT CHARACTER}")] * count)


@fault(an_unusual_but_correct_stream)
def a_chat_endpoint_that_answers_500():
    class BrokenChat(FakeServer):
        async def _route(self, request):
            if request.path.endswith("/chat/completions"):
                return web.json_response({"error": "Internal error"}, status=500)
            return await super()._route(request)

    return prompts(BrokenChat)


# Cancellation


def a_server_with_one_slot_that_stops():
    return cancellation(family="llamacpp", slots=1)


@fault(a_server_with_one_slot_that_stops)
def generation_that_outlives_the_client():
    return cancellation(timeout_s=0.5, faults={"keeps_generating"})


@fault(a_server_with_one_slot_that_stops)
def generation_that_continues_off_the_gauges():
    return cancellation(family="llamacpp", faults={"keeps_generating", "hides_abandoned"})


@fault(a_server_with_one_slot_that_stops)
def a_slot_that_leaks_on_cancel():
    return cancellation(timeout_s=0.5, faults={"keeps_the_slot"})


@fault(a_server_with_one_slot_that_stops)
def a_cancel_that_ends_the_whole_batch():
    return cancellation(faults={"cancels_all"})


# Speed. The right result for a false count or a false time is to record no speed.


def speculative_decoding():
    return sweep(chunk_tokens=4, faults={"lone_first_token"})


@fault(speculative_decoding, outcome="no sample")
def usage_that_claims_six_times_the_tokens():
    return sweep(faults={"sends_a_sixth"})


@fault(speculative_decoding, outcome="no sample")
def a_proxy_that_buffers_12_kib():
    return sweep(held_bytes=12 << 10)
