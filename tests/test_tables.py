"""Tables line up, and show a user's text as it is."""

import subprocess
import sys

import pytest

from edge_harness.tables import format_table


def test_columns_line_up_by_their_width_on_screen():
    rows = [("模型", "", "1", "first\nsecond"), ("a", "", "1,000", "")]
    assert format_table(rows, indent=2, right=[2]).splitlines() == [
        "  模型      1  first",
        "               second",
        "  a     1,000",
    ]


def test_no_rows_give_no_text():
    assert format_table([]) == ""


@pytest.mark.parametrize("colour", [False, True])
def test_text_is_not_interpreted(colour):
    row = ("[red]x[/nothing] :smile: 12 'a'", "a\x1b[2J\rb\u202ec")
    assert format_table([row], colour=colour) == "[red]x[/nothing] :smile: 12 'a'  a [2J b c\n"


@pytest.mark.parametrize("term", ["dumb", "xterm"])
def test_a_long_row_is_neither_wrapped_nor_cut(monkeypatch, term):
    for name, value in {"COLUMNS": "40", "FORCE_COLOR": "1", "TERM": term}.items():
        monkeypatch.setenv(name, value)
    words = " ".join(["word"] * 500)
    assert format_table([(("a", "red"), words)]) == f"a  {words}\n"


def test_styles_are_shown_with_colour(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert format_table([(("failed", "red"), "x")], colour=True) == "\x1b[31mfailed\x1b[0m  x\n"


def test_rich_is_not_imported_until_a_table_is_drawn():
    modules = "edge_harness.tables, edge_harness.plugin, edge_harness.cli.main"
    code = f"import sys, {modules}; sys.exit('rich' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
