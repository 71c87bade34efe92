"""Read what a vendor's genai_config.json says about its device and its longest prompt."""

from collections.abc import Iterator
from pathlib import PureWindowsPath
from typing import Any

import msgspec

from .files import Folder, unreadable

_BUILDER_TARGETS = {"cpu", "cuda", "dml", "webgpu"}
_OPENVINO_PROMPT_TOKENS = 1024  # OpenVINO's default for MAX_PROMPT_LEN on an NPU.


class _ProviderOptions(msgspec.Struct):
    device_type: str = ""
    backend_path: str = ""
    backend_type: str = ""
    device_filtering_options: dict[str, Any] = {}
    enable_causallm: str = ""
    load_config: str = ""
    hybrid_opt_max_seq_length: str = ""
    hybrid_opt_chunk_context: str = ""
    max_length_for_kv_cache: str = ""


class _SessionOptions(_ProviderOptions):
    """Session options. Ryzen AI's older folders have the provider's options here."""

    provider_options: list[dict[str, _ProviderOptions]] = []
    custom_ops_library: str | None = None


class _Stage(msgspec.Struct):
    filename: str = ""
    session_options: _SessionOptions = msgspec.field(default_factory=_SessionOptions)


class DecoderConfig(_Stage):
    """The `model.decoder` object of genai_config.json."""

    inputs: dict[str, Any] = {}
    outputs: dict[str, Any] = {}
    pipeline: list[dict[str, _Stage]] | dict[str, _Stage] = []

    @property
    def stages(self) -> list[_Stage]:
        groups = self.pipeline if isinstance(self.pipeline, list) else [self.pipeline]
        return [stage for group in groups for stage in group.values()]

    @property
    def is_vendor_prepared(self) -> bool:
        providers = {name for name, _ in self._providers()} - _BUILDER_TARGETS
        return bool(self.pipeline or self.session_options.custom_ops_library or providers)

    def devices(self) -> Iterator[tuple[str, str]]:
        """Yield the (provider, device) pairs that the config names.

        OpenVINO and QNN run on several kinds of device, and a profile does not name the device.
        """
        for provider, options in self._providers():
            filtered = options.device_filtering_options.get("hardware_device_type")
            if provider.startswith("openvino"):
                device = options.device_type or filtered or "cpu"
                yield "OpenVINOExecutionProvider", str(device).lower().partition(".")[0]
            elif provider.startswith("qnn"):
                backend = PureWindowsPath(options.backend_path or options.backend_type).name.lower()
                device = next((it for it in ("cpu", "gpu") if it in backend), filtered or "npu")
                yield "QNNExecutionProvider", str(device).lower()
            elif provider.startswith(("ryzenai", "vitisai")):
                yield "VitisAIExecutionProvider", "npu"

    def token_limit(self, folder: Folder) -> int | None:
        """Return the most tokens that the compiled model takes, if the folder sets a limit."""
        try:
            return min((int(it) for it in self._limits(folder) if it), default=None)
        except (ValueError, TypeError, AttributeError) as error:
            raise unreadable(f"{folder.name} has an invalid limit on tokens ({error}).") from None

    def _limits(self, folder: Folder) -> Iterator[Any]:
        # AMD's file has one limit for each release of Ryzen AI Software.
        limits = folder.optional_json("rai_config.json").get("max_prompt_length", {})
        yield from limits.values() if isinstance(limits, dict) else [limits]
        on_intel_npu = ("OpenVINOExecutionProvider", "npu") in self.devices()
        for options in (self.session_options, *(it for _, it in self._providers())):
            yield options.max_length_for_kv_cache
            if options.hybrid_opt_chunk_context != "1":
                yield options.hybrid_opt_max_seq_length
            if on_intel_npu and options.enable_causallm.lower() == "true":
                inline = options.load_config if options.load_config.strip()[:1] == "{" else "{}"
                npu = msgspec.json.decode(inline).get("NPU", {})
                yield npu.get("MAX_PROMPT_LEN", _OPENVINO_PROMPT_TOKENS)

    def _providers(self) -> Iterator[tuple[str, _ProviderOptions]]:
        for stage in (self, *self.stages):
            for each in stage.session_options.provider_options:
                yield from ((name.lower(), options) for name, options in each.items())
