"""`edge-harness report`"""

import argparse
from pathlib import Path

from ...errors import BadInput, ExitStatus
from ...results.report.render import FleetReport, to_html, to_markdown
from ...routes.table import Config
from ..output_files import replace_file
from ..progress import showing_progress
from ..result import Result
from .compare import Sources

_RENDERERS = {".html": to_html, ".htm": to_html, ".md": to_markdown}


def report(config: Config, arguments: argparse.Namespace) -> Result:
    outputs: list[Path] = arguments.output or [Path("edge-report.html").absolute()]
    for output in outputs:
        if output.suffix.lower() not in _RENDERERS:
            raise BadInput(f"--output must end in .html or .md, but the name is {output.name}.")
    sources = Sources(config, arguments)
    with showing_progress():
        runs, missing = sources.history(), sources.missing()
    comparisons = sources.latest_comparisons()
    sent, threshold = sources.sent, arguments.threshold
    fleet = FleetReport(runs, sent, comparisons, missing, threshold, sources.ab_entries())
    for output in outputs:
        text = _RENDERERS[output.suffix.lower()](fleet)
        try:
            replace_file(output, text)
        except OSError as error:
            raise BadInput(f"Cannot write {output} ({error.strerror}). Change --output.") from None
        print(f"Wrote {output}")
    print(fleet.headline)
    return ExitStatus.PASSED, {"outputs": outputs, "headline": fleet.headline}
