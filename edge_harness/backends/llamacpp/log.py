"""Read facts from llama-server's log. This module does no I/O."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from ...routes.route import MIB

_LONGEST_LINE = 1 << 14
# The log also has the model's metadata, each entry as KEY = VALUE.
_LISTENING = re.compile(r"^[^=]*listening on http://127\.0\.0\.1:(\d+)")
_FEATURES = re.compile(r"system_info: .*\bCPU : (.*)")
_END_OF_TEXT = re.compile(r"print_info: EOG token += (\d+)")
_ASSERTION = re.compile(r"GGML_ASSERT\(.{,200}?\) failed")
_BUFFER = re.compile(r": +(\w+) +(model|KV|RS|compute) buffer size = +([\d.]+) MiB")
_NODE = re.compile(r"node # *\d+ \( *(\w+)\): .*?\[ *(\w+) *\]")
_WEIGHT = re.compile(r"(blk\.\d+\.[\w.]+|(?:token_embd|output)\.weight)(?= *\()")
# The instruction sets that llama.cpp's kernels gain most from, by the system's name for each.
_VECTOR_SETS = {
    "avx": "AVX",
    "avx2": "AVX2",
    "avx512f": "AVX512",
    "asimd": "NEON",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}


@dataclass(frozen=True)
class ScheduledNode:
    """A node of a graph, as the scheduler prints it with GGML_SCHED_DEBUG=2."""

    op: str
    backend: str
    """The first five characters of the name of the backend that ran the node."""
    weight: str | None
    """The first twenty characters of the name of the model's tensor that the node reads."""


@dataclass
class ServerLog:
    port: int | None = None
    cpu_features: list[str] | None = None
    end_of_text: set[int] = field(default_factory=set)
    buffers: list[tuple[str, str, int]] = field(default_factory=list)
    """Each buffer's device, purpose and size."""
    last_graph: list[ScheduledNode] = field(default_factory=list)
    failed_assertion: str | None = None
    """The logging thread can write many more lines before the server aborts."""
    has_served: bool = False
    """Whether a request has ended."""
    _partial: bytes = b""

    def feed(self, data: bytes) -> None:
        if self.has_served:  # Nothing more is needed, and parsing would disturb a benchmark.
            return
        *lines, rest = (self._partial + data).split(b"\n")
        self._partial = rest[-_LONGEST_LINE:]
        for line in lines:
            self._read(line.decode(errors="replace"))

    def bytes_on(self, device: str) -> int:
        """Return the memory that llama.cpp allocated on a device, beyond the resident memory."""
        private = f"{device}_Private"
        own = [each for each in self.buffers if each[0] in (device, private)]
        # The compute buffer is reported each time that it is reserved again.
        compute = max((size for _, purpose, size in own if purpose == "compute"), default=0)
        # Metal's shared buffers are the process's own pages, and the CPU fills these ones.
        filled = [each for each in own if each[0] == private or not device.startswith("MTL")]
        return compute + sum(size for _, purpose, size in filled if purpose != "compute")

    def unused_instructions(self, instruction_sets: Iterable[str]) -> list[str]:
        """Return the vector instructions that the processor has and the build does not use."""
        if self.cpu_features is None:
            return []
        present = (name for flag, name in _VECTOR_SETS.items() if flag in instruction_sets)
        return [name for name in present if name not in self.cpu_features]

    def _read(self, line: str) -> None:
        if failed := _ASSERTION.search(line):
            self.failed_assertion = failed[0]
        elif self.port is None:
            self._read_startup(line)
        elif "## SPLIT #0:" in line:
            self.last_graph = []
        elif node := _NODE.search(line):
            weight = _WEIGHT.search(line, node.end())
            self.last_graph.append(ScheduledNode(node[1], node[2], weight[1] if weight else None))
        elif "release:" in line:
            self.has_served = True

    def _read_startup(self, line: str) -> None:
        if found := _LISTENING.search(line):
            self.port = int(found[1])
        elif found := _FEATURES.search(line):
            self.cpu_features = re.findall(r"(\w+) = 1\b", found[1])
        elif found := _END_OF_TEXT.search(line):
            self.end_of_text.add(int(found[1]))
        elif found := _BUFFER.search(line):
            self.buffers.append((found[1], found[2], int(float(found[3]) * MIB)))
