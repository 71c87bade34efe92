"""The one table of settings behind `--NAME`, pytest's `--edge-NAME` and the profile's keys."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar

from ..errors import BadInput
from . import values
from .values import list_of, number, one_of, seconds, size, some_of, switch, text, whole_number

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNNAMED_MODEL = "(the server's model)"
DEVICE_KINDS = ("gpu_discrete", "gpu_integrated", "npu", "cpu")
DTYPES = ("auto", "float32", "bfloat16", "float16", "int4")
SIGNALS = ("server", "cpu", "gpu", "thermal", "power")
CRITERIA = ("startup", "prompts", "cancellation", "parity", "placement", "memory")
BENCHMARKS = ("sweep", "graph", "soak")

Group = Literal[
    "host",
    "model",
    "plan",
    "worker",
    "generation",
    "sampling",
    "criteria",
    "graph",
    "window",
    "sweep",
    "record",
]
T = TypeVar("T")


@dataclass(frozen=True)
class Option:
    group: Group
    metavar: str | None
    """None for a switch."""
    parse: Callable[[object], Any]
    help: str
    repeats: bool = False
    per_route: bool = True

    def argparse_keywords(self, default: object) -> dict[str, Any]:
        """An option that was not given stays None, so that the profile can supply it."""
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
        described = self.help + (f" (default: {shown})" if default else "")
        if self.metavar is None:
            return {"action": "store_true", "default": None, "help": described}
        action = "append" if self.repeats else "store"
        return {"action": action, "metavar": self.metavar, "help": described}


def _setting(
    default: T, group: Group, metavar: str | None, parse: Any, help: str, **traits: bool
) -> T:
    option = Option(group, metavar, parse, help, **traits)
    may_hold_a_secret = metavar in ("URL", "KEY=VALUE")  # pytest prints a failed test's arguments.
    return field(
        default_factory=lambda: default, repr=not may_hold_a_secret, metadata={"option": option}
    )


_MOST_TOKENS = 1 << 22
_count, _tokens = whole_number(1), whole_number(1, _MOST_TOKENS)


def _device(value: object) -> str:
    if not re.fullmatch(rf"({'|'.join(DEVICE_KINDS)})(:[0-9]{{1,3}})?", str(value)):
        raise ValueError(f"one of {', '.join(DEVICE_KINDS)}, with or without :NUMBER")
    return str(value)


def _models(value: object) -> tuple[str, ...]:
    """Parse one model or a list of them. A path may contain commas, so nothing is split."""
    return tuple(map(text, value if isinstance(value, list | tuple) and value else [value]))


def _sizes_by_name(value: object) -> dict[str, int]:
    try:
        return {name: whole_number(0)(size) for name, size in values.pairs(value).items()}
    except ValueError:
        raise ValueError("NAME=SIZE, as in batch=1") from None


# fmt: off
# ruff: noqa: RUF009 - `_setting` makes a field
@dataclass(frozen=True)
class Settings:
    host_profile: Path | None = _setting(
        None, "host", "FILE", values.path,
        "the host profile (default: edge-harness.toml, if there is one)", per_route=False)

    route: tuple[str, ...] = _setting(
        (), "model", "ROUTE", list_of(text),
        "a route to use; repeats, takes commas, takes 'all'", repeats=True, per_route=False)
    device: str | None = _setting(
        None, "model", "DEVICE", _device, "insist on this kind of device; KIND:1 is the second one")
    prefer: str | None = _setting(
        None, "model", "DEVICE", _device, "try this kind of device first, and then the others")
    model: str = _setting(
        DEFAULT_MODEL, "model", "MODEL", _models,
        "a hub id, a checkpoint folder or an exported ONNX folder; repeat it to test several",
        repeats=True)
    url: str | None = _setting(
        None, "model", "URL", text, "an OpenAI-compatible server, with or without /v1")
    tokenizer: str | None = _setting(
        None, "model", "MODEL", text, "take the tokenizer from this hub id or folder")
    dtype: str = _setting(
        "auto", "model", "TYPE", one_of(*DTYPES), f"the weights' type: {', '.join(DTYPES)}")
    max_model_len: int | None = _setting(
        None, "model", "N", whole_number(2),
        "tokens a sequence, prompt included (default: 4096, or the model's limit if lower)")
    max_num_seqs: int | None = _setting(
        None, "model", "N", _count,
        "requests that run at once; the rest queue (default: 1; criteria take 2)")
    max_num_batched_tokens: int = _setting(
        256, "model", "N", _count, "prompt tokens in one prefill step")
    cuda_graphs: bool = _setting(
        False, "model", None, switch, "let vLLM capture CUDA graphs, which reserves 2 GiB more")
    compile: bool = _setting(False, "model", None, switch, "let vLLM compile with torch.compile")
    cpu_offload: int | None = _setting(
        None, "model", "SIZE", size, "let vLLM keep this much of a GPU's weights in RAM")
    digest_weights: bool = _setting(
        False, "model", None, switch, "add each weight file's SHA-256 to the plan")
    mask: tuple[str, ...] = _setting(
        (), "model", "KINDS", list_of(one_of(*DEVICE_KINDS)),
        f"device kinds to leave out: {', '.join(DEVICE_KINDS)}", repeats=True)
    memory_limit: int | None = _setting(
        None, "model", "SIZE", size, "plan as if no more RAM than this were available")
    allow_emulated: bool = _setting(
        False, "model", None, switch, "accept an emulator or a software adapter as the device")
    emulated_text: bool = _setting(
        False, "model", None, switch, "generate text on an emulator too, which can take hours")
    genai: bool = _setting(
        False, "model", None, switch,
        "generate with onnxruntime-genai, as a vendor-prepared folder always does")

    hardware: Path | None = _setting(
        None, "plan", "FILE", values.path, "plan for another host, from its devices --json",
        per_route=False)

    threads: int | None = _setting(
        None, "worker", "N", whole_number(1, 1024),
        "the runtime's threads (default: the physical cores that this process may use)")
    provider_dir: str | None = _setting(
        None, "worker", "FOLDER", text, "the folder that holds the provider's library")
    worker_address: str = _setting(
        "127.0.0.1", "worker", "ADDRESS", text,
        "the address that workers connect back to; 'auto' is the one towards the default gateway")
    start_timeout: float = _setting(
        120, "worker", "SECONDS", seconds, "for a worker to start and connect")
    load_timeout: float = _setting(
        1800, "worker", "SECONDS", seconds, "for a model to export or to load")
    call_timeout: float = _setting(
        300, "worker", "SECONDS", seconds, "for a worker to make any progress")
    cancel_timeout: float = _setting(
        5, "worker", "SECONDS", seconds, "for a cancelled request to stop")
    close_timeout: float = _setting(
        10, "worker", "SECONDS", seconds, "for a worker to exit before it is killed")

    max_tokens: int = _setting(128, "generation", "N", _count, "tokens to generate for a prompt")
    temperature: float = _setting(0, "sampling", "T", number(0, 100), "0, the default, is greedy")
    seed: int | None = _setting(None, "sampling", "N", whole_number(0), "makes sampling repeatable")

    require_route: bool = _setting(
        False, "criteria", None, switch,
        "under pytest, fail when a route is missing or a criterion is unverified")
    only: tuple[str, ...] = _setting(
        (), "criteria", "MARKERS", list_of(text),
        "run and require these criteria alone", repeats=True)
    reference: str | None = _setting(
        None, "criteria", "MODEL", text,
        "the checkpoint that parity is judged against (default: the model's own)")
    min_placement: float = _setting(
        0.5, "criteria", "SHARE", number(0, 1), "the least share of the work on the device")

    inputs: Path | None = _setting(
        None, "graph", "FILE.npz", values.path, "the graph's inputs (default: made for its types)")
    dim: Mapping[str, int] = _setting(
        {}, "graph", "NAME=SIZE", _sizes_by_name, "fixes a free dimension; repeats", repeats=True)
    runs: int | None = _setting(
        None, "graph", "N", whole_number(1, 1_000_000),
        "timed runs (default: 10 to place a graph, 6 in a benchmark)")
    profile_dir: Path | None = _setting(
        None, "graph", "FOLDER", values.path, "keep the runtime's profile there")
    format: str | None = _setting(
        None, "graph", "FORMAT", text, "the format that the graph must have, such as onnx:a16w8")
    opset: int | None = _setting(None, "graph", "N", _count, "the opset that the graph must have")
    component: str | None = _setting(None, "graph", "NAME", text, "which part of a model it is")
    source_model: str | None = _setting(None, "graph", "MODEL", text, "the model that it came from")
    exporter: str | None = _setting(
        None, "graph", "NAME", text, "what exported it (default: the file's producer)")

    metrics_url: str | None = _setting(
        None, "window", "URL", text, "the server's Prometheus page (default: --url's /metrics)")
    signals: tuple[str, ...] = _setting(
        (), "window", "SIGNALS", some_of(one_of(*SIGNALS)),
        f"what to watch, of {', '.join(SIGNALS)} (default: all that can be read)", repeats=True)
    max_foreign_cpu: float | None = _setting(
        None, "window", "CORES", number(0, 100_000),
        "the cores that others may keep busy (default: 0.25, or a twentieth of all if more)")
    poll: float = _setting(2, "window", "SECONDS", number(0.01, 3600), "between two samples")
    confirm: int = _setting(6, "window", "N", _count, "quiet samples in a row that open a window")
    window_timeout: float = _setting(
        3600, "window", "SECONDS", seconds, "of waiting for clean windows, in all")

    clean_window: bool = _setting(
        False, "sweep", None, switch, "measure only while nothing else loads the machine")
    retries: int = _setting(
        2, "sweep", "N", whole_number(0, 1000), "repeats of a benchmark whose window was dirty")
    benchmarks: tuple[str, ...] = _setting(
        ("sweep", "graph"), "sweep", "NAMES", some_of(one_of(*BENCHMARKS)),
        f"which to run, of {', '.join(BENCHMARKS)}", repeats=True, per_route=False)
    prompt_tokens: tuple[int, ...] = _setting(
        (), "sweep", "N,...", some_of(_tokens),
        "each request's new prompt (default: 2048; 256 on a CPU route)", repeats=True)
    gen_tokens: tuple[int, ...] = _setting(
        (), "sweep", "N,...", some_of(_tokens),
        "tokens that each request generates (default: 128; 32 on a CPU route)", repeats=True)
    context_tokens: tuple[int, ...] = _setting(
        (0,), "sweep", "N,...", some_of(whole_number(0, _MOST_TOKENS)),
        "tokens before the prompt; over 0, also measured once they are cached", repeats=True)
    concurrency: tuple[int, ...] = _setting(
        (1, 2, 4), "sweep", "N,...", some_of(whole_number(1, 1024)),
        "requests at once", repeats=True)
    warmup_runs: int = _setting(
        2, "sweep", "N", whole_number(0, 1_000_000), "runs before the timed ones")
    soak_time: float = _setting(300, "sweep", "SECONDS", seconds, "for which soak holds its load")
    graph: Path | None = _setting(
        None, "sweep", "FILE.onnx", values.path,
        "what the graph benchmarks time (default: the route's probe, or a small MLP)")

    history: Path = _setting(
        Path("edge-history.jsonl"), "record", "FILE", values.path, "where records are appended")
    host: str | None = _setting(
        None, "record", "NAME", text, "this host's name in records (default: its own)")
    variant: str | None = _setting(None, "record", "NAME", text, "starts a separate series")
    label: Mapping[str, str] = _setting(
        {}, "record", "KEY=VALUE", values.pairs, "noted in each record; repeats", repeats=True)
# fmt: on


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Settings)}


def dashed(name: str) -> str:
    return name.replace("_", "-")


def pytest_flag(name: str) -> str:
    """Return a setting's option as it is spelled under pytest."""
    is_bare = name in ("route", "require_route", "clean_window")
    return f"--{'' if is_bare else 'edge-'}{dashed(name)}"


def parse_value(parse: Callable[[object], T], value: object, where: str) -> T:
    try:
        return parse(value)
    except ValueError as error:
        shown = value[0] if isinstance(value, list) and len(value) == 1 else value
        raise BadInput(f"{where} must be {error}, not {shown!r:.80}.") from None


def parse_given(given: Mapping[str, object], spell: Callable[[str], str]) -> dict[str, Any]:
    """Check the settings that a user gave. `spell` writes a name the way that user did."""
    for name in given.keys() - OPTIONS.keys():
        raise BadInput(f'There is no setting "{name}". {values.suggest(name, OPTIONS)}')
    return {
        name: parse_value(OPTIONS[name].parse, value, spell(name))
        for name, value in given.items()
        if value is not None
    }
