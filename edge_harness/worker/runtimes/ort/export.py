"""Turn a checkpoint into an ONNX decoder with onnxruntime-genai's model builder."""

import runpy
import sys

from ...service import Service, queued


class Export(Service):
    packages = ("onnxruntime_genai", "torch", "transformers")

    @queued
    def export(self, checkpoint: str, output: str, precision: str, target: str) -> None:
        # The command line is the builder's documented interface; its functions change.
        sys.argv = [
            "builder",
            f"--input={checkpoint}",
            f"--output={output}",
            f"--cache_dir={output}/scratch",
            f"--precision={precision}",
            f"--execution_provider={target}",
            "--extra_options",
            "hf_token=false",
            "hf_remote=false",
            "prune_lm_head=true",  # Logits for the last position only.
        ]
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
