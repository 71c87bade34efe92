"""Export a checkpoint to an ONNX decoder with onnxruntime-genai's model builder."""

import runpy
import sys

from ...service import Service, queued
from ...wire.calls import ExportDecoder


class Export(Service):
    packages = ("onnxruntime_genai", "torch", "transformers")

    @queued
    def export(self, call: ExportDecoder) -> None:
        run_builder(call)


def run_builder(call: ExportDecoder) -> None:
    # The command line is the builder's documented interface. The Python API is not stable.
    sys.argv = [
        "builder",
        f"--input={call.checkpoint}",
        f"--output={call.output}",
        f"--cache_dir={call.output}/scratch",
        f"--precision={call.precision}",
        f"--execution_provider={call.target}",
        "--extra_options",
        "hf_token=false",
        "hf_remote=false",
        "prune_lm_head=true",  # Logits for the last position only.
        # The KV buffers cover the full context. A windowed cache would fail in the plain runtime.
        "windowed_kv_cache=false",
    ]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
