"""The harness's extension for the process in which vLLM runs the model."""

from typing import Any

from ..pytorch.devices import device_peak_bytes
from ..pytorch.operator_trace import OperatorTrace

_STEP_METHODS = ("execute_model", "sample_tokens")


class Observer:
    """A mixin for vLLM's worker class. `collective_rpc` calls these methods by name."""

    device: Any

    def edge_start_trace(self) -> None:
        self._edge_trace = trace = OperatorTrace()

        def traced(step: Any) -> Any:
            def run(*args: Any, **kwargs: Any) -> Any:
                with trace:
                    return step(*args, **kwargs)

            return run

        vars(self).update({name: traced(getattr(self, name)) for name in _STEP_METHODS})

    def edge_end_trace(self) -> list[dict[str, Any]]:
        for name in _STEP_METHODS:
            delattr(self, name)
        return list(map(vars, self._edge_trace.operators))  # vLLM's RPC takes only plain data.

    def edge_device_peak_bytes(self) -> int | None:
        return device_peak_bytes(self.device)
