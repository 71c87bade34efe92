import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from edge_harness.errors import BadInput
from edge_harness.results.history import salvage
from edge_harness.results.history.reading import read_history

from ..support.histories import record, sweep

HISTORY = Path("history.jsonl")
RECORDS = [sweep(day, 50, host="é", reason='a {"brace": \u2028 here') for day in range(3)]
A, B, C = (json.dumps(each, ensure_ascii=False) for each in RECORDS)


def read(content):
    HISTORY.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [json.loads(text) for _, text in read_history(HISTORY)]


def skipped_lines(caplog):
    return [int(message.split("line ")[1].partition(":")[0]) for message in caplog.messages]


@pytest.mark.parametrize(
    ("content", "skipped"),
    [
        pytest.param(f"{A}{B}\n{C}", [], id="two on a line"),
        pytest.param(f"{A}\n{B}\n{C}\n{A[:200]}", [4], id="torn end"),
        pytest.param(f"{A}\n{A[:200]}{B}\n{{\n{C}\n", [2, 3], id="glued to a torn one"),
        pytest.param(f"\n\n{A}\n  \n{B}\n{C}\n\n", [], id="blank lines"),
        pytest.param(f"\ufeff{A}\r\n{B}\r\n\ufeff{C}\r\n", [], id="BOMs and CRLF"),
        pytest.param(f"{A}\r\n{B}\r\n{C}\r\n".encode("utf-16"), [], id="UTF-16"),
        pytest.param(f"{A}\n{B}\n{C}\n".encode("utf-16-be") + b"\0", [4], id="torn UTF-16"),
        pytest.param(f"{A}\n".encode() + f"{B}\r\n{C}\r\n".encode("utf-16-le"), [], id=">>"),
        pytest.param(f"{A}\n\0\0\0\0{B}\n{C}\n", [], id="zeros after a power cut"),
        pytest.param(f"\0\0\0\0{A}\n{B}\n{C}\n", [], id="zeros at the start"),
        pytest.param(f"{A}\r\n{B}\r\n{C}\r\n".encode("utf-32-be"), [], id="UTF-32"),
        pytest.param(f"<<<<<<< HEAD\n{A}\n=======\n{B}\n>>>>>>> x\n{C}", [1, 3, 5], id="conflict"),
        pytest.param("\n".join(json.dumps(each, indent=2) for each in RECORDS), [], id="jq"),
        pytest.param(json.dumps(RECORDS, indent=1), [], id="array"),
        pytest.param(f'{A}\n[1]\n{{"a": 1}}\n{B}\n{"[" * 9999}\n{C}', [2, 3], id="other JSON"),
    ],
)
def test_every_complete_record_is_read(content, skipped, caplog):
    assert read(content) == RECORDS
    assert skipped_lines(caplog) == skipped


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(B.encode()) - 1), st.sampled_from([b"", b"\n", b"\r\n"]))
def test_a_record_cut_at_any_byte_costs_only_itself(cut, after):
    assert read(f"{A}\n".encode() + B.encode()[:cut] + after + C.encode()) == RECORDS[::2]


def test_the_windows_code_page_is_read():
    line = json.dumps(record(host="Zoë"), ensure_ascii=False)
    assert read(line.encode("cp1252"))[0]["host"] == "Zoë"


def test_nan_is_a_metric_that_was_not_measured():
    line = json.dumps(record(evidence={"gap": float("nan")}))
    assert read(line)[0]["evidence"] == {"gap": None}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"schema": 2}, "upgrade edge-harness"),
        ({"outcome": "ok"}, "$.outcome"),
        ({"ts": 1}, "$.ts"),
    ],
)
def test_a_record_that_breaks_the_format_is_skipped_with_its_fault(changes, said, caplog):
    assert read(f"{A}\n{json.dumps(record(**changes))}") == RECORDS[:1]
    assert said in caplog.text
    assert skipped_lines(caplog) == [2]


@pytest.mark.parametrize("lines", [3, 5000])
def test_a_file_of_another_kind_gets_one_error(lines, caplog):
    with pytest.raises(BadInput, match=r"No record was found.*line 1:.*history import"):
        read("host,tok/s\n" * lines)
    assert not caplog.messages


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr(salvage, "_MAX_LINE", 1 << 20)
    with pytest.raises(BadInput, match="a line over 1 MiB"):
        read("x" * (2 << 20))
