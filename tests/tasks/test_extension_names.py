"""What a package needs to write a task comes from `edge_harness.tasks`."""

import re

from edge_harness import tasks

from ..support.commands import ROOT


def test_the_docs_list_exactly_the_names_that_load():
    page = (ROOT / "docs" / "extending.md").read_text("utf-8")
    rows = re.findall(r"\| `edge_harness.tasks` \|(.*)", page)

    assert sorted(re.findall(r"\w+", "".join(rows))) == tasks.__all__
    assert [getattr(tasks, name).__name__ for name in tasks.__all__] == tasks.__all__
