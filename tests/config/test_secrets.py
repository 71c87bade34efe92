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


@pytest.mark.parametrize(
    "name",
    [
        *("apiKey", "accessToken", "clientSecret", "HF_TOKEN", "api-key"),
        *("API_KEYS", "DB_PASS", "HF_TOKEN_2", "HF_TOKEN_READ", "dbPass", "DB_PWD"),
    ],
)
def test_a_secret_is_recognised_by_its_name_in_any_position(name):
    assert scrub(f"--label {name}=c2VjcmV0== next", []) == f"--label {name}={HIDDEN} next"
    assert scrub_data({"nested": [{name: "abc"}]}, []) == {"nested": [{name: HIDDEN}]}
    secrets = secret_values({name: "0123456789"})
    assert scrub_data(["it said 0123456789"], secrets) == [f"it said {HIDDEN}"]


def test_what_only_looks_like_a_secret_stays():
    evidence = {"text": "sorted(words, key=len)", "max_tokens": "128", "tokenizer": "gpt2"}
    assert scrub_data(evidence, []) == evidence


@pytest.mark.parametrize(
    "name",
    ["BYPASS", "compass", "PWD", "OLDPWD", "max_tokens", "HF_TOKEN_PATH", "passes", "MONKEY"],
)
def test_a_similar_name_is_not_a_secret(name):
    assert scrub_data({name: "/some/value"}, secret_values({name: "/some/value"})) == {
        name: "/some/value"
    }


@pytest.mark.parametrize("user", ["ann:hunter2", "http://ann:hunter2", "ann:h@unter/2", "hunter2"])
@pytest.mark.parametrize("host", ["lab:8000", "lab", "[::1]:80/v1"])
def test_a_url_option_keeps_only_its_address(user, host):
    kept = f"{user.rpartition('//')[0] and 'http://'}{HIDDEN}@{host}"
    assert scrub_command(["--url", f"{user}@{host}"]) == ["--url", kept]
    assert scrub_command([f"--edge-metrics-url={user}@{host}"]) == [f"--edge-metrics-url={kept}"]


def test_an_address_in_a_text_loses_its_password_and_other_uses_of_at_stay():
    assert scrub_data("no answer at ann:pw@lab:80", []) == f"no answer at {HIDDEN}@lab:80"
    assert scrub_data("http://ann:p@ss@lab/", []) == f"http://{HIDDEN}@lab/"
    assert scrub_labels({"db": "ann:pw@lab"}) == {"db": f"{HIDDEN}@lab"}
    assert scrub_data("Email:ann@example.org", []) == "Email:ann@example.org"
    labels = {"image": "vllm:0.9@sha256:1234", "owner": "ann@example.org"}
    assert scrub_labels(labels) == labels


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
