"""The definition of a route: which runtime runs a model, on which devices and systems."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..backends.backend import Backend

DEFAULT_ROUTE = "ort-cpu"
SERVER_ROUTE = "server"
ENGINE_FEATURES = ("compile", "cuda_graphs", "cpu_offload", "gpu_layers", "kv_dtype")

MIB = 1 << 20

LINUX_X64, LINUX_ARM64, MAC_ARM64 = "Linux x86_64", "Linux arm64", "Darwin arm64"
WINDOWS_X64, WINDOWS_ARM64 = "Windows x86_64", "Windows arm64"
CUDA_13_DRIVER = 580


@dataclass(frozen=True)
class Wheels:
    """Where a route's requirements have wheels. `setup` refuses to build anywhere else."""

    platforms: tuple[str, ...] = (LINUX_X64, LINUX_ARM64, MAC_ARM64, WINDOWS_X64, WINDOWS_ARM64)
    """The OS and processor pairs. A pair counts only if its OS is in the route's `systems`."""
    pythons: tuple[str, ...] = ("3.11", "3.12", "3.13", "3.14")
    nvidia_driver: int | None = None
    """The oldest major version of NVIDIA's driver that can run the wheels."""


@dataclass(frozen=True)
class ProviderSpec:
    """The part of a runtime that runs the model: an execution provider or a PyTorch device type."""

    name: str
    options: Mapping[str, str] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    """Other names for the provider in ONNX Runtime's profiles."""
    needs_confirmation: bool = False
    """Whether the provider can accept a node and run it on the CPU without telling ONNX Runtime."""
    float32_runs_as: str = "fp32"
    """The precision in which the real accelerator computes a float32 graph."""
    float_compiler_option: str | None = None
    """The option that selects the provider's compiler for float graphs, and so a float32 probe."""
    opsets: range = range(1, 1000)
    is_always_present: bool = False
    """Whether the device exists wherever the runtime is installed, so planning can skip a check."""
    lister: str | None = None
    """The function that lists the provider's devices. None means that there is only the CPU.

    The form is `module:function` for a module of worker/runtimes, or `/path/file.py:function`.
    The function runs in the route's interpreter.
    """


@dataclass(frozen=True)
class Route:
    """A named way to run a model: a runtime, its provider, and what both need."""

    name: str
    devices: Mapping[str, str | None]
    """The supported device kinds, the preferred kind first, each with the format of its probe."""
    requirements: tuple[str, ...] = ()
    """The packages that `setup` installs."""
    requirements_without_deps: tuple[str, ...] = ()
    """More packages that `setup` installs, whose own dependencies would replace the runtime."""
    beyond_setup: str | None = None
    """The other things that the route needs and `setup` cannot install, such as a driver."""
    provider: ProviderSpec | None = None
    modules: tuple[str, ...] = ("numpy",)
    """The modules that the route's interpreter must have."""
    systems: tuple[str, ...] = ("Linux", "Darwin", "Windows")
    """The operating systems that the worker can run on. WSL counts as Linux."""
    wheels: Wheels | None = None
    """Where `setup` can install the requirements. With None, `setup` tries on every host."""
    patch: Path | None = None
    """A script that `setup` runs in the new environment, to correct a fault in a package."""
    vendor: str | None = None
    """The vendor, if the route supports only one vendor's accelerators."""
    hidden_in_wsl: bool = False
    """Whether the device is visible only to Windows, so that WSL needs a Windows worker."""
    vendor_pythons: tuple[tuple[str, str], ...] = ()
    """Where the vendor installs Python: an environment variable, and a glob under its folder."""
    chunks_prefill: bool = True
    """Whether the runtime can take a prompt in several chunks."""
    dtypes: tuple[str, ...] = ("float32",)
    """The data types in which the route runs a checkpoint. On a CPU, `auto` means the first."""
    quantisations: Mapping[str, float | str] = field(default_factory=dict)
    """The supported quantisation schemes, each with its compute capability or instruction set."""
    features: tuple[str, ...] = ()
    """The settings from ENGINE_FEATURES that the route supports."""
    uv_options: tuple[str, ...] = ()
    """Options for uv. If set, `setup` installs with uv, which picks the host's PyTorch build."""
    runtime_reserve: int = 2048 * MIB
    """The memory that the runtime itself uses, in bytes. The default is a generous estimate."""
    env: Mapping[str, str] = field(default_factory=dict)
    emulator_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that make the provider list its emulator, so that it can be reported or allowed."""
    python: str | None = None
    program: str | None = None
    """The runtime's own program, for a backend that starts one instead of a worker."""
    owner: "Backend | None" = field(default=None, repr=False)
    """The backend that defines the route. The registry sets it; read it through `backend`."""

    @property
    def backend(self) -> "Backend":
        assert self.owner, f"{self.name} is not in the route table"
        return self.owner

    @property
    def platforms(self) -> list[str]:
        """The platforms on which `setup` can build the route's environment."""
        listed = self.wheels.platforms if self.wheels else ()
        return [each for each in listed if each.split()[0] in self.systems]

    @property
    def variables(self) -> dict[str, str]:
        return {**self.emulator_env, **self.env}

    def variable(self, kind: str) -> str:
        return f"EDGE_HARNESS_{kind}_{self.name.upper().replace('-', '_').replace('.', '_')}"


# A user cannot select these two routes, but their interpreters are found in the same way.
EXPORTER = Route(
    "export",
    {"cpu": None},
    modules=("onnxruntime", "onnxruntime_genai", "onnx_ir", "torch", "transformers"),
    runtime_reserve=768 * MIB,
)
REFERENCE = Route(
    "reference", {"cpu": None}, modules=("torch", "transformers"), runtime_reserve=640 * MIB
)
# A task's pre-processing runs in the reference's interpreter, usually without PyTorch.
PROCESSOR = Route("reference", {"cpu": None}, modules=("transformers",), runtime_reserve=96 * MIB)
# Under --ssh the reference runs on the laptop, so the pre-processing gets its own environment.
BOARD_PROCESSOR = replace(
    PROCESSOR, name="processor", requirements=("transformers>=5.18", "pillow", "soxr")
)
# Piper's phonemiser is under the GPL, so it is never installed beside the harness.
PHONEMISER = Route(
    "phonemiser",
    {"cpu": None},
    requirements=("piper-tts==1.8.0", "onnxruntime==1.32.0"),
    modules=("piper",),
    wheels=Wheels((LINUX_X64, LINUX_ARM64, MAC_ARM64, WINDOWS_X64)),
    runtime_reserve=72 * MIB,
)
