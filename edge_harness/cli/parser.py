"""The command-line parser. Most options are generated from the table of settings."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NoReturn

from ..config.secrets import scrub
from ..config.settings import OPTIONS, Group, Settings, dashed
from ..errors import BadInput
from .history_arguments import add_history_arguments


@dataclass(frozen=True)
class Command:
    handler: str
    """The handler, as "module.function". It is imported only on use, to keep --help fast."""
    help: str
    groups: tuple[Group, ...] = ()
    extras: tuple[str, ...] = ()
    """Individual settings from other option groups."""
    prints_colour: bool = False
    """Whether the command escapes untrusted text itself. Otherwise all of its output is escaped."""


_ACCEPT = Command(
    "accept.accept",
    "run the acceptance criteria and record the results",
    ("model", "generation", "criteria", "data", "worker", "record"),
    ("metrics_url", "inputs", "dim"),
    prints_colour=True,
)

_PLACE = Command(
    "place.place",
    "run one ONNX graph, check its outputs and measure where it ran",
    ("graph", "worker"),
    ("route", "device", "prefer", "mask", "memory_limit", "allow_emulated", "min_placement"),
)

COMMANDS = {
    "init": Command(
        "init.init", "write a host profile for this machine, and an example test", extras=("host",)
    ),
    "devices": Command(
        "devices.devices",
        "list this host's devices and memory, and the routes for each device",
        extras=("mask", "allow_emulated", "provider_dir", "start_timeout"),
    ),
    "routes": Command(
        "routes.routes",
        "list the routes, with the reason for each unavailable route",
        extras=("route", "url", "device", "allow_emulated", "provider_dir", "start_timeout"),
    ),
    "setup": Command("setup.setup", "install a route's runtime", extras=("provider_dir",)),
    "doctor": Command(
        "doctor.doctor",
        "check a route step by step, and say how to fix the first failure",
        ("worker",),
        ("route", "url", "device", "allow_emulated"),
    ),
    "plan": Command(
        "plan.plan",
        "check that a model fits, without loading it",
        ("model", "plan"),
        ("threads", "reference", "data"),
    ),
    "run": Command(
        "run.run",
        "run a model on one prompt, picture or recording",
        ("model", "generation", "sampling", "worker"),
        ("data", "reference"),
    ),
    "accept": _ACCEPT,
    "parity": replace(_ACCEPT, handler="accept.parity", help="the same as accept --only parity"),
    "place": _PLACE,
    "external": replace(_PLACE, help="the same as place, with --graph GRAPH"),
    "diagnose": replace(
        _PLACE,
        handler="diagnose.diagnose",
        help="find the nodes that make an ONNX graph's outputs wrong",
        extras=(*_PLACE.extras, "max_samples", "history", "host"),
    ),
    "gate": Command(
        "gate.gate", "run a command in a clean (undisturbed) window", ("window",), ("url",)
    ),
    "bench": Command(
        "accept.bench",
        "run the benchmarks and record the results",
        ("model", "data", "worker", "window", "sweep", "record"),
        ("limit", "reference", "runs", "inputs", "dim"),
        prints_colour=True,
    ),
    "ab": Command(
        "ab.ab",
        "find out whether B is slower than A, even on a noisy host",
        ("model", "data", "worker", "window", "record"),
        (
            *("clean_window", "retries", "warmup_runs", "graph", "inputs", "dim", "min_placement"),
            *("prompt_tokens", "gen_tokens", "context_tokens", "concurrency", "reference"),
        ),
    ),
    "history list": Command("history.list_records", "list records", extras=("history",)),
    "history merge": Command(
        "history.merge", "add other hosts' histories, without duplicates", extras=("history",)
    ),
    "history import": Command(
        "history.import_runs",
        "add the results of llama-bench, llama-benchy or mjolnir",
        extras=("history", "variant", "label"),
    ),
    "history export": Command(
        "history.export", "write the records' metrics to a CSV file", extras=("history",)
    ),
    "history schema": Command("history.schema", "print the JSON Schema of a record"),
    "compare": Command("compare.compare", "find regressions between runs", extras=("history",)),
    "report": Command("report.report", "write an HTML or Markdown report", extras=("history",)),
    "matrix": Command("compare.matrix", "check a CI matrix, and list its jobs"),
}
ON_OTHER_HOSTS = Command("ssh.run_on_hosts", "any of the commands above, with --ssh")

_OPERANDS = {
    "gate": "[-- COMMAND] ",
    "setup": "ROUTE ",
    "place": "GRAPH ",
    "diagnose": "GRAPH ",
    "external": "--graph GRAPH ",
    "history merge": "FILE... ",
    "history import": "FILE... ",
    "ab": "--a NAME=VALUE --b NAME=VALUE ",
    "history export": "FILE.csv ",
    "compare": "[BASE [NEW]] ",
    "matrix": "FILE ",
}


class JsonTargetIsInput(BadInput):
    """Bad input where the file after --json may be an input, and so must not be overwritten."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        reads_a_file = _OPERANDS.get(self.get_default("command"), "").startswith("FILE")
        kind = JsonTargetIsInput if reads_a_file else BadInput
        raise kind(f'{scrub(message, [])}. See "{self.prog} --help".')


def output_parser() -> _Parser:
    """Return a parser for --json alone, so that errors in other options are reported as JSON."""
    parser = _Parser(prog="edge-harness", add_help=False, allow_abbrev=False)
    parser.add_argument("--json", metavar="FILE", help="write the result as JSON (- for stdout)")
    return parser


@cache
def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="edge-harness",
        description="Acceptance tests and benchmarks for models on edge hardware.",
        epilog="Exit status: 0 passed, 1 internal error, 2 refused or bad input, 3 did not pass.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    families = {"": parser.add_subparsers(dest="command", metavar="COMMAND", required=True)}
    parsers = {}
    for name, command in COMMANDS.items():
        family, _, verb = name.rpartition(" ")
        if family not in families:
            head = families[""].add_parser(
                family, help="list, add or export records", allow_abbrev=False
            )
            families[family] = head.add_subparsers(metavar="COMMAND", required=True)
        parsers[name] = families[family].add_parser(
            verb,
            help=command.help,
            description=command.help,
            usage=f"%(prog)s {_OPERANDS.get(name, '')}[options]",
            parents=[output_parser()],
            allow_abbrev=False,
        )
        parsers[name].set_defaults(command=name, parser=parsers[name])
        _add_ssh_options(parsers[name])
        _add_settings(parsers[name], command)
    _add_own_arguments(parsers)
    add_history_arguments(parsers)
    return parser


def _add_ssh_options(parser: argparse.ArgumentParser) -> None:
    section = parser.add_argument_group("other hosts")
    section.add_argument(
        "--ssh",
        metavar="[USER@]HOST",
        action="append",
        help="run the command on this host, and fetch its records; can be repeated",
    )
    section.add_argument("--ssh-config", metavar="FILE", type=Path, help="passed to ssh -F")


def _add_own_arguments(commands: Mapping[str, argparse.ArgumentParser]) -> None:
    run, setup = commands["run"], commands["setup"]
    run.add_argument(
        "--prompt",
        "--input",
        required=True,
        metavar="TEXT",
        help="the model's text, or the path of its picture or recording",
    )
    run.add_argument("--chat", action="store_true", help="send the prompt as a chat message")
    run.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="save a voice's audio as FILE.wav, or a pipeline's audio or text",
    )
    setup.add_argument("name", metavar="ROUTE")
    setup.add_argument("--python", help="the Python to create the route's environment from")
    commands["doctor"].add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="write a bundle for a bug report",
    )
    gate = commands["gate"]
    gate.add_argument("watched", metavar="COMMAND", nargs="*", help="the command to run")
    gate.add_argument(
        "--entry-only",
        action="store_true",
        help="check only before the command starts; use this if it sends requests to the server",
    )
    for place in (commands["place"], commands["external"], commands["diagnose"]):
        place.add_argument("path", metavar="GRAPH", nargs="?", help="an .onnx file")
        place.add_argument("--graph", help="the same as the GRAPH argument")
        place.add_argument(
            "--reference",
            dest="reference_graph",
            metavar="GRAPH",
            help="the graph to compare outputs with (default: the same graph on the CPU)",
        )
    commands["diagnose"].add_argument(
        "--output", type=Path, metavar="DIR", help="write reproducers and the remedy to this folder"
    )
    commands["diagnose"].add_argument(
        "--min-snr",
        metavar="DB",
        help="the SNR that the outputs must reach (default: the minimum of the graph's format)",
    )


def _add_settings(parser: argparse.ArgumentParser, command: Command) -> None:
    defaults = Settings()
    for group in dict.fromkeys(option.group for option in OPTIONS.values()):
        section = parser.add_argument_group(f"{group} options")
        for name, option in OPTIONS.items():
            wanted = group in ("host", *command.groups) or name in command.extras
            if option.group == group and wanted:
                keywords = option.argparse_keywords(getattr(defaults, name))
                section.add_argument(f"--{dashed(name)}", **keywords)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"edge-harness {version('edge-harness')}")
        parser.exit()
