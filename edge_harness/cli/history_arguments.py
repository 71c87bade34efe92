"""The arguments of the commands that read the history or compare.

Here --host and --route are filters, not settings. A profile must not filter a listing, and a
history may contain routes that only another host's profile defines.
"""

import argparse
import sys
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from ..config import values

T = TypeVar("T")


def add_history_arguments(commands: Mapping[str, argparse.ArgumentParser]) -> None:
    for name in ("history list", "history export", "history merge", "compare", "report"):
        _add_filter(commands[name], "host")
        _add_filter(commands[name], "route")
    _add_listing(commands["history list"])
    _add_listing(commands["history export"])
    commands["history export"].add_argument("output", metavar="FILE.csv", type=_PATH)
    _add_sources(commands["history merge"], commands["history import"])
    for name in ("compare", "report"):
        _add_comparison_options(commands[name])
    _add_sides(commands["ab"])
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


def _add_sides(ab: argparse.ArgumentParser) -> None:
    for side in "ab":
        ab.add_argument(
            f"--{side}",
            metavar="NAME=VALUE",
            action="append",
            default=[],
            help=f"a setting or route-table key for side {side.upper()} only; can be repeated",
        )
    _add_threshold(ab)
    ab.add_argument(
        "--max-time",
        metavar="SECONDS",
        type=_checked(values.seconds),
        default=300,
        help="stop measuring after this time, even if undecided (default: 300)",
    )
    ab.add_argument("--strict", action="store_true", help="also fail if inconclusive")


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
        help="the route to record (default: server, or llama-bench for its results)",
    )


def _add_comparison_options(parser: argparse.ArgumentParser) -> None:
    _add_threshold(parser)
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


def _add_threshold(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        metavar="SHARE",
        type=_checked(_threshold),
        default=0.05,
        help="the smallest change that counts, such as 2%% (default: 5%%)",
    )


def _threshold(text: str) -> float:
    fraction = values.share(text)
    if "%" not in text:  # 0.5 and 5 are easy to mean differently.
        print(f"--threshold {float(text):g} is read as {fraction * 100:g}%.", file=sys.stderr)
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
