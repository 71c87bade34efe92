"""The route table. A route is a row of data: which runtime runs a model, on what, and where."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..backends.backend import Backend

DEFAULT_ROUTE = "ort-cpu"
SERVER_ROUTE = "server"
ENGINE_FEATURES = ("compile", "cuda_graphs", "cpu_offload")

MIB = 1 << 20


@dataclass(frozen=True)
class ProviderSpec:
    """What takes the work inside a runtime: an execution provider, or a kind of PyTorch device."""

    name: str
    options: Mapping[str, str] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    """Other names under which profiles show it."""
    needs_confirmation: bool = False
    """Whether it can take a node and run it on the CPU, unknown to ONNX Runtime."""
    float32_runs_as: str = "fp32"
    """What a real accelerator of its kind computes a float32 graph in."""
    opsets: range = range(1, 1000)
    is_always_present: bool = False
    """Whether an installed runtime always has its device, so that planning need not ask."""
    lister: str | None = None
    """The function that lists its devices in the route's interpreter. None means just the CPU.

    It is `module:function` for a module of worker/runtimes, or `/path/file.py:function`.
    """


@dataclass(frozen=True)
class Route:
    name: str
    devices: Mapping[str, str | None]
    """The kinds that it runs on, the preferred first, each with the format of its probe."""
    requirements: tuple[str, ...] = ()
    """What `setup` installs."""
    beyond_setup: str | None = None
    """What it also needs, and `setup` cannot install."""
    provider: ProviderSpec | None = None
    modules: tuple[str, ...] = ("numpy",)
    """The modules that the route's interpreter must have."""
    systems: tuple[str, ...] = ("Linux", "Darwin", "Windows")
    """The systems that its worker can run on. WSL counts as Linux."""
    vendor: str | None = None
    """Whose accelerators it takes, if only one maker's."""
    hidden_in_wsl: bool = False
    """Whether the device is visible only to Windows, so that WSL needs a Windows worker."""
    vendor_pythons: tuple[str, ...] = ()
    """Where the vendor's installer puts an interpreter, as patterns under the user's home."""
    dtypes: tuple[str, ...] = ("float32",)
    """What it runs a checkpoint in. On a CPU, `auto` means the first."""
    quantisations: Mapping[str, float | str] = field(default_factory=dict)
    """The schemes that it takes, each with the compute capability or instruction set it needs."""
    features: tuple[str, ...] = ()
    """Which of the settings in ENGINE_FEATURES it can honour."""
    uv_options: tuple[str, ...] = ()
    """With these, `setup` installs through uv, which finds PyTorch's build for the host."""
    runtime_reserve: int = 2048 * MIB
    """The runtime's own footprint. It is generous unless it has been measured."""
    env: Mapping[str, str] = field(default_factory=dict)
    emulator_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that make the provider show an emulator, so that it can be named or allowed."""
    python: str | None = None
    owner: "Backend | None" = field(default=None, repr=False)
    """The route table sets this. Read it through `backend`."""

    @property
    def backend(self) -> "Backend":
        assert self.owner, f"{self.name} is not in the route table"
        return self.owner

    @property
    def variables(self) -> dict[str, str]:
        return {**self.emulator_env, **self.env}

    def variable(self, kind: str) -> str:
        return f"EDGE_HARNESS_{kind}_{self.name.upper().replace('-', '_').replace('.', '_')}"


# Not routes that a user selects, but their interpreters are found the same way.
EXPORTER = Route(
    "export",
    {"cpu": None},
    modules=("onnxruntime", "onnxruntime_genai", "onnx_ir", "torch", "transformers"),
    runtime_reserve=768 * MIB,
)
REFERENCE = Route(
    "reference",
    {"cpu": None},
    modules=("torch", "transformers"),
    runtime_reserve=640 * MIB,
)
