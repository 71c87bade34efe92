"""The arguments of the commands that read the history.

Here --host and --route are filters, not settings. A profile must not filter a listing, and a
history may contain routes that only another host's profile defines.
"""

import argparse
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from ..config import values

T = TypeVar("T")


def add_history_arguments(commands: Mapping[str, argparse.ArgumentParser]) -> None:
    for name in ("history list", "history merge", "compare", "report"):
        _add_filter(commands[name], "host")
        _add_filter(commands[name], "route")
    _add_listing(commands["history list"])
    _add_sources(commands["history merge"], commands["history import"])
    for name in ("compare", "report"):
        _add_comparison_options(commands[name])
    compare = commands["compare"]
    side = "a run id, a file, or a selector such as host:NAME, route:NAME or variant:NAME"
    compare.add_argument("base", metavar="BASE", nargs="?", help=side)
    compare.add_argument("new", metavar="NEW", nargs="?", help="like BASE (default: latest run)")
    compare.add_argument(
        "--strict", action="store_true", help="also fail if inconclusive or incomparable"
    )
    compare.add_argument("--all", action="store_true", help="also list the unchanged metrics")
    commands["report"].add_argument(
        "--output",
        metavar="FILE",
        type=_PATH,
        action="append",
        help="the .html or .md file to write; can be repeated (default: edge-report.html)",
    )
    commands["matrix"].add_argument("matrix", metavar="FILE", type=_PATH)


def _add_filter(parser: argparse.ArgumentParser, key: str, *choices: str) -> None:
    parser.add_argument(
        f"--{key}",
        dest=f"only_{key}s",
        metavar=key.upper(),
        action="extend",
        default=[],
        type=_checked(values.list_of(values.one_of(*choices) if choices else values.text)),
        help=f"only this {key}{': ' if choices else ''}{', '.join(choices)}; repeat, or use commas",
    )


def _add_listing(parser: argparse.ArgumentParser) -> None:
    for key in ("model", "run", "name"):
        _add_filter(parser, key)
    _add_filter(parser, "kind", "criterion", "benchmark", "run")
    _add_filter(parser, "outcome", "passed", "failed", "skipped", "error")
    parser.add_argument(
        "--since", metavar="DATE", type=_checked(_time), help="earliest date (UTC): 2026-12-01"
    )
    parser.add_argument(
        "--last", metavar="N", type=_checked(values.whole_number(1)), help="only the last N records"
    )


def _add_sources(merge: argparse.ArgumentParser, importer: argparse.ArgumentParser) -> None:
    text = _checked(values.text)
    merge.add_argument(
        "files", metavar="FILE", nargs="+", type=_PATH, help="a history, or a folder of histories"
    )
    importer.add_argument("files", metavar="FILE", nargs="+", type=_PATH)
    importer.add_argument(
        "--host",
        metavar="NAME",
        type=text,
        help="host to record (default: from the file, or local)",
    )
    importer.add_argument(
        "--route",
        dest="as_route",
        metavar="ROUTE",
        type=text,
        default="server",
        help="the route to record (default: server)",
    )


def _add_comparison_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        metavar="SHARE",
        type=_checked(_fraction),
        default=0.05,
        help="the smallest change that counts, such as 5%% or 0.05 (default: 5%%)",
    )
    parser.add_argument(
        "--baseline",
        metavar="RUN",
        action="append",
        default=[],
        help="make this run the new baseline, replacing earlier runs; can be repeated",
    )
    parser.add_argument(
        "--matrix", metavar="FILE", type=_PATH, help="include only the hosts in this CI matrix"
    )
    parser.add_argument(
        "--sent",
        metavar="FILE",
        type=_PATH,
        help="the records of this CI run; hosts with none are MISSING (default: the history)",
    )


def _fraction(value: object) -> float:
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = 0
    fraction = number / 100 if text.endswith("%") or number >= 1 else number
    if not 0 < fraction < 1:
        raise ValueError("a value between 0 and 100%, as in 5% or 0.05")
    return fraction


def _time(value: object) -> datetime:
    try:
        when = datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError("a date or a time, as in 2026-12-01 or 2026-12-01T09:30") from None
    return when if when.tzinfo else when.replace(tzinfo=UTC)


def _checked(parse: Callable[[Any], T]) -> Callable[[str], T]:
    def check(value: str) -> T:
        try:
            return parse(value)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"must be {error}, not {value!r:.80}") from None

    return check


_PATH: Callable[[str], Path] = _checked(values.path)
