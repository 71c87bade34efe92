"""A pipeline's timeline in the report."""

import re
from pathlib import Path

import pytest

from ..support.commands import harness
from ..support.histories import record, write

NAME = "<b>|x"
STAGES = [{"name": NAME, "route": "r", "busy_s": 1, "waiting_s": 0.5, "slowdown": 1.25}]
SPANS = {"name": NAME, "busy": [[0, 1]], "held": [[1, 1.5]], "outputs": [1]}
REQUEST = {"first_output_s": 1, "latency_s": 2, "stages": [SPANS], "playback": [[1, 1.5], [2, 9]]}


def page(suffix="html", **changes):
    evidence = {"stages": STAGES, "timeline": REQUEST | changes}
    write([record(0, name="pipeline", route="pipeline", evidence=evidence)])
    path = Path(f"report.{suffix}")
    assert harness("report", "--output", path).status == 0
    return path.read_text(encoding="utf-8")


def test_each_span_is_drawn_at_its_time_and_a_gap_in_playback_is_a_stall():
    bars = re.findall(r'<i class="(\w+)" style="left:([\d.]+)%;width:([\d.]+)%"', html := page())
    seconds = [(kind, *(round(float(it) * 0.0212, 2) for it in at)) for kind, *at in bars]

    assert seconds == [
        *(("busy", 0, 1), ("held", 1, 0.5), ("output", 1, 0)),
        *(("playing", 1, 0.5), ("playing", 2, 0.12), ("stall", 1.5, 0.5)),
    ]
    assert NAME not in html
    assert "| &lt;b&gt;\\|x | r | 1.000 s | 0.500 s | 1.25" in page("md")


@pytest.mark.parametrize("changes", [{"latency_s": 0}, {"stages": "x"}, {"playback": [[-1, 1e99]]}])
def test_malformed_evidence_is_left_out(changes):
    assert 'id="pipelines"' not in page(**changes)
