"""The backend's side in the harness: its route, its worker, and the models that it takes."""

from pathlib import Path

from edge_harness.backends import Model, ProviderSpec, ResolvedRoute, Route, WorkerBackend

WORKER = Path(__file__).with_name("worker.py")


class NumpyBackend(WorkerBackend):
    routes = (
        Route(
            "numpy-cpu",
            devices={"cpu": None},
            provider=ProviderSpec("cpu"),
            modules=("numpy", "ml_dtypes", "safetensors", "threadpoolctl"),
            requirements=("ml_dtypes", "safetensors", "threadpoolctl"),
            runtime_reserve=200 << 20,
        ),
    )
    services = f"{WORKER}:NumpyText", f"{WORKER}:NumpyPlain"

    def format_problem(self, route: ResolvedRoute, model: Model) -> tuple[str, str] | None:
        config = model.files.optional_json("config.json")
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        is_plain_llama = (
            config.get("model_type") == "llama"
            and rope.get("rope_type", rope.get("type", "default")) == "default"
            and not (config.get("attention_bias") or config.get("mlp_bias"))
        )
        refusal = "numpy-cpu runs only Llama models with plain RoPE.", "Choose --route torch-cpu."
        return super().format_problem(route, model) or (None if is_plain_llama else refusal)
