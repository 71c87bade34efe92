import sys

import pytest

from edge_harness.config.secrets import (
    HIDDEN,
    scrub,
    scrub_command,
    scrub_data,
    scrub_labels,
    scrub_record,
    secret_values,
)


@pytest.mark.parametrize("name", ["apiKey", "accessToken", "clientSecret", "HF_TOKEN", "api-key"])
def test_a_secret_is_recognised_by_its_name_in_any_position(name):
    assert scrub(f"--label {name}=c2VjcmV0== next", []) == f"--label {name}={HIDDEN} next"
    assert scrub_data({"nested": [{name: "abc"}]}, []) == {"nested": [{name: HIDDEN}]}
    secrets = secret_values({name: "0123456789"})
    assert scrub_data(["it said 0123456789"], secrets) == [f"it said {HIDDEN}"]


def test_what_only_looks_like_a_secret_stays():
    evidence = {"text": "sorted(words, key=len)", "max_tokens": "128", "tokenizer": "gpt2"}
    assert scrub_data(evidence, []) == evidence


def test_a_label_keeps_all_but_its_secrets():
    labels = {"cmd": "serve --api-key sk-12345678 --dtype bfloat16", "src": "http://h/?token=abc"}
    assert scrub_labels(labels) == {
        "cmd": "serve --api-key [hidden] --dtype bfloat16",
        "src": "http://h/?token=[hidden]",
    }


@pytest.mark.parametrize(
    "arguments",
    [
        ["--api-key", "sk-12345678"],
        ["--label", 'cfg={"api_key": "sk-12345678"}'],
        ["--label", "header=Authorization: Bearer sk-12345678"],
    ],
)
def test_a_command_line_keeps_no_key(arguments):
    kept = " ".join(scrub_command([*arguments, "--max-tokens", "12345679"]))
    assert ("sk-" in kept, "12345679" in kept) == (False, True)


def test_a_record_keeps_its_series_fields_and_generated_text():
    record = {
        "kind": "benchmark",
        "host": "raspberrypi",
        "params": {"key": "short", "secret_word": "apple"},
        "evidence": {"first_token": "Paris"},
        "environment": {},
    }
    assert scrub_record(record, ["raspberry", "benchmark"]) == record

    record |= {"reason": "raspberry was refused", "evidence": {"api_key": "sk-01"}}
    scrubbed = scrub_record(record, ["raspberry"])
    assert (scrubbed["reason"], scrubbed["evidence"]) == (
        f"{HIDDEN} was refused",
        {"api_key": HIDDEN},
    )


def test_a_key_from_an_option_or_in_an_address_is_hidden_in_a_reason(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pytest", "--api-key", "sk-12345678"])
    reason = "http://h/v1?api_key=sk-other&n=1 refused sk-12345678"
    scrubbed = scrub_record({"reason": reason}, secret_values())["reason"]
    assert scrubbed == f"http://h/v1?api_key={HIDDEN}&n=1 refused {HIDDEN}"
