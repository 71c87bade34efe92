"""The report's content. integration/test_report_page.py opens the page in a browser."""

import html
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from edge_harness.results.report import trends

from ..support.commands import harness
from ..support.histories import CRITERIA, SETUP, acceptance, grid, sweeps, write

SKIPPED = {"outcome": "skipped", "reason": "no device"}


def report(records, *options):
    write(records)
    ran = harness("report", "--output", "r.md", "--output", "out/r.html", *options)
    assert ran.status == 0
    return Path("r.md").read_text("utf-8"), Path("out/r.html").read_text("utf-8")


def rendered(markdown):
    return MarkdownIt().enable(["table", "strikethrough"]).render(markdown)


def matrix(records):
    body = rendered(report(records)[0]).split("<tbody>")[1].partition("</tbody>")[0]
    rows = [re.findall(r"<td.*?>(.*)</td>", row) for row in body.split("<tr>")[1:]]
    return [[html.unescape(re.sub("</?strong>", "", cell)) for cell in row] for row in rows]


@pytest.mark.parametrize(
    ("run", "verdict", "parity"),
    [
        (acceptance(1, "FAIL", {"parity": {"outcome": "failed"}}), "FAIL", "❌"),
        (acceptance(1, "INCOMPLETE", {"parity": None}), "INCOMPLETE", "not selected"),
        (acceptance(1, "PASS", {"parity": SKIPPED}), "PASS", "n/a"),
        (acceptance(1, None, {"parity": None}), "INTERRUPTED", "not reached"),
        (acceptance(1, None), "INTERRUPTED", "✅"),
        (acceptance(1, params={**SETUP, "emulated": True}), "PASS, emulated", "✅"),
        (acceptance(1, "NOT RUN", params={"dtype": "int4"}, **SKIPPED), "NOT RUN", "⚠️ skipped"),
    ],
)
def test_a_row_shows_the_latest_run_for_what_it_is(run, verdict, parity):
    (row,) = matrix([*run, *acceptance(0), *grid(2, 50)])
    assert (row[3], row[4 + CRITERIA.index("parity")]) == (verdict, parity)


def test_a_pass_in_one_type_does_not_hide_a_failure_in_another():
    rows = matrix([*acceptance(0, "FAIL"), *acceptance(1, params={**SETUP, "dtype": "int4"})])
    assert [row[3] for row in rows] == ["FAIL", "PASS"]


def test_names_and_reasons_stay_text_in_markdown():
    name = "<script>x</script> | *a* [b](c) `d` _e_ &amp; ~~f~~ \\"
    failed = {"outcome": "failed", "reason": "one | two\n# three @team https://example.com"}
    records = [*acceptance(0, host=name), *acceptance(1, "FAIL", {"parity": failed}, host=name)]
    (row,) = matrix(records)
    page = rendered(report(records)[0])

    assert (row[0], len(row)) == (name, 10)
    assert not re.search(r"<(script|em|a|code|s|h1)\b|@team|https://", page)
    assert "<td>one | two # three" in page


@pytest.mark.parametrize(
    "evidence",
    [
        None,
        [1],
        {"fraction": "most", "probe": [1], "cpu_ops": 3, "budget_bytes": "1 GiB", "summary": {}},
        {"fraction": None, "probe": {"a": None}, "budget_bytes": 9, "budget": 1, "peak_bytes": []},
    ],
)
def test_evidence_of_any_shape_is_tolerated(evidence):
    markdown, _ = report(acceptance(0, evidence=evidence, environment=evidence, params=evidence))
    assert "1 of 1 route passes" in markdown
    assert "% of" not in markdown


def test_placement_and_memory_come_from_the_evidence():
    part = {"fraction": 0.25, "basis": "compute", "cpu_ops": [{"op": "MatMul", "count": 2}]}
    criteria = {
        "placement": {"evidence": {"fraction": None, "probe": {"mlp": {"placement": part}}}},
        "memory": {"evidence": {"peak_bytes": 3 << 30, "budget_bytes": 2 << 30}},
    }
    markdown, page = report(acceptance(0, "FAIL", criteria))

    assert "| decoder | not measured |" in markdown
    assert "| probe mlp | 25.0% of compute | 2 MatMul |" in markdown
    assert "| 3.00 GiB | 2.00 GiB |" in markdown
    assert "Over its budget" in page


def test_the_report_agrees_with_compare():
    assert "1 regression" in report(sweeps(100, 10))[0]
    assert "no regression found" in report(sweeps(100, 10), "--baseline", "run-1")[0]
    assert "Nothing to compare yet" in report(grid(0, 100))[0]


def test_a_long_history_loses_its_oldest_points(monkeypatch):
    monkeypatch.setattr(trends, "_MAX_BYTES", 20_000)
    _, page = report([each for day in range(40) for each in grid(day, 50)])

    assert '"run-39"' in page
    assert '"run-0"' not in page
    assert "leave out the oldest runs" in page


def test_a_large_fleet_fits_a_comment_and_shows_its_failures():
    failed = {"parity": {"outcome": "failed", "reason": "why " * 200}}
    runs = [acceptance(0, host=f"h{index}") for index in range(120)]
    runs += [acceptance(0, "FAIL", failed, host=f"z{index}") for index in range(120)]
    markdown, page = report([each for run in runs for each in run])

    assert len(markdown.encode()) < 65_536
    assert markdown.count("**FAIL**") == 120
    assert "200 of 240 routes" in page


@pytest.mark.parametrize(
    ("benchmarks", "headline", "said"),
    [
        (grid(1, 50), "✅ 1 of 1 route passes", None),
        (grid(1, 50, closed=False), "⚠️ 1 of 1 route passes, benchmarks are", "INTERRUPTED"),
        (
            grid(1, 50, outcome="failed", reason="it hung"),
            "❌ 1 of 1 route passes, bench",
            "it hung",
        ),
    ],
)
def test_benchmarks_that_did_not_pass_are_in_the_headline(benchmarks, headline, said):
    markdown, page = report([*acceptance(0), *benchmarks])

    assert markdown.startswith(f"## {headline}")
    for form in (markdown, page):
        if said:
            assert said in form
        assert ("Benchmarks that did not pass" in form) == bool(said)


def test_a_route_that_has_been_set_up_since_has_one_row():
    missing = acceptance(0, "NOT RUN", params={**SETUP, "dtype": None}, **SKIPPED)
    assert [row[3] for row in matrix([*missing, *acceptance(1, "INCOMPLETE")])] == ["INCOMPLETE"]


def test_one_models_benchmarks_do_not_hide_anothers_failure():
    assert "fail on 1 route" in report(grid(0, 9, model="big", outcome="failed") + grid(1, 50))[0]
