import itertools

import pytest

from edge_harness.backends.server.metrics import UnknownMetrics, parse_load
from edge_harness.sessions.activity import ActivityUnreadable

IDLE = "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n"


def vllm_page(running=0, waiting=0, generated=32, drafts=0, engine=0):
    labels = f'engine="{engine}",model_name="a {{b}}, \\"c\\""'
    figures = {
        "num_requests_running": running,
        "num_requests_waiting": waiting,
        "generation_tokens_total": generated,
        "generation_tokens_created": 1.79e9,
        "num_preemptions_total": 0,
        "spec_decode_num_drafts_total": drafts,
        "spec_decode_num_draft_tokens_total": drafts * 3,
        "spec_decode_num_accepted_tokens_total": drafts * 2.25,
    }
    lines = ["# HELP vllm:num_requests_running Requests in batches."]
    lines += [f"vllm:{name}{{{labels}}} {float(value)}" for name, value in figures.items()]
    lines.append(f'vllm:num_requests_waiting_by_reason{{{labels},reason="capacity"}} {waiting}')
    name = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    lines += [f'{name}{{{labels},position="{at}"}} {drafts * 0.75}' for at in range(3)]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    ("family", "page"),
    [
        ("vllm", vllm_page(running=2, waiting=3)),
        ("vllm", "\ufeff" + vllm_page(running=2, waiting=3).replace("\n", "\r\n")),
        ("llamacpp", "llamacpp:requests_processing 2\nllamacpp:requests_deferred 3"),
        ("sglang", 'sglang:num_running_reqs{tp_rank="0"} 2.0\nsglang:num_queue_reqs 3.0\n'),
        (
            "lemonade",
            'lemonade_server_up 1\nlemonade_llamacpp_requests_processing{model_name="a"} 2\n'
            'lemonade_llamacpp_requests_deferred{model_name="a"} 3\n',
        ),
        (
            "sglang",
            'sglang_num_running_reqs{priority=""} 2\nsglang_num_running_reqs{priority="1"} 2\n'
            'sglang_num_queue_reqs{priority=""} 3\n',
        ),
    ],
)
def test_a_busy_page(family, page):
    load = parse_load(page)
    assert (load.family, load.running, load.waiting) == (family, 2, 3)
    assert load.is_lazy == (family == "sglang")


@pytest.mark.parametrize("replicas", [1, 2])
def test_sglang_ranks_count_a_request_once_but_replicas_are_summed(replicas):
    page = ""
    for dp, tp, pp in itertools.product(range(replicas), range(4), range(2)):
        labels = f'dp_rank="{dp}",tp_rank="{tp}",pp_rank="{pp}",moe_ep_rank="{tp % 2}"'
        page += f"sglang:num_running_reqs{{{labels}}} 1\nsglang:num_queue_reqs{{{labels}}} 2\n"
        for mode, tokens in {"decode": 50, "prefill_compute": 900, "prefill_cache": 70}.items():
            page += f'sglang:realtime_tokens_total{{{labels},mode="{mode}"}} {tokens}\n'
    load = parse_load(page)
    assert (load.running, load.waiting, load.steps) == (replicas, 2 * replicas, 50 * replicas)


def test_lemonade_without_request_gauges_is_never_read_as_idle():
    with pytest.raises(UnknownMetrics, match=r"only for a loaded llama\.cpp model"):
        parse_load("lemonade_server_up 1\nlemonade_output_tokens_total 9\n")


def test_an_invalid_line_is_shown_without_control_characters():
    with pytest.raises(ActivityUnreadable) as raised:
        parse_load("vllm:num_requests_running \x1b[2J")
    assert str(raised.value).isprintable()


def test_counters_show_requests_between_two_readings():
    before, after = parse_load(vllm_page()), parse_load(vllm_page(generated=348, drafts=8))
    seen = after.speculation_since(before)

    assert (after.requests, after.gain_since(before, "generated")) == (0, 316)
    assert (seen.drafts, seen.acceptance_length, seen.acceptance_rate) == (8, 3.25, 0.75)
    assert seen.accepted_by_position == [6, 6, 6]
    assert after.speculation_since(after) is None
    assert after.gain_since(before, "steps") is None


def test_engines_are_summed():
    load = parse_load(vllm_page(running=3) + vllm_page(engine=1))
    assert (load.running, load.generated) == (3, 64)


def test_a_timestamp_is_no_value():
    assert parse_load(IDLE.replace(" 0", " 0 1758801600000")).requests == 0


def test_a_restart_shows_as_counters_that_fell():
    before, after = parse_load(vllm_page(generated=40)), parse_load(vllm_page(generated=3))
    assert after.fell_since(before) == parse_load(IDLE).fell_since(before) == ["generated"]
    assert before.fell_since(after) == []


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1", "many", ""])
def test_an_invalid_count_is_never_read_as_idle(value):
    with pytest.raises(ActivityUnreadable, match="invalid count"):
        parse_load(IDLE.replace("running 0", f"running {value}"))


@pytest.mark.parametrize("page", ["", "<html>", "go_goroutines 8\n", "vllm:num_requests_waiting 0"])
def test_a_page_without_known_gauges_names_them(page):
    with pytest.raises(
        UnknownMetrics, match=r"vllm:num_requests_running.*llamacpp:.*sglang:"
    ) as it:
        parse_load(page)
    assert it.value.exit_status == 2
