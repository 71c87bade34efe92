"""The memory model of transformers."""

from dataclasses import replace

from ...models.checkpoint import Checkpoint
from ...planning.budget import Budget, Job, model_budget, with_overheads
from ...routes.interpreters.inspections import installed

_CUDA_LIBRARY_BYTES = 1 << 30


def transformers_budget(job: Job, checkpoint: Checkpoint) -> Budget:
    budget, stored = model_budget(job), checkpoint.stored_bytes
    # Each step copies the KV cache into longer tensors, and malloc keeps some old tensors.
    budget = replace(budget, activation_bytes=budget.activation_bytes + budget.kv_bytes // 2)
    # transformers uses the memory-mapped file directly, unless it converts weights or fuses
    # experts.
    is_as_stored = (job.float_type, budget.weights_bytes) == (checkpoint.dtype, stored)
    copy = 0 if is_as_stored and not checkpoint.architecture.has_experts else stored
    return with_overheads(job, budget, copy, cuda_library_bytes(job))


def cuda_library_bytes(job: Job) -> int:
    """Return the size of CUDA's libraries, which a CUDA build loads even to run on the CPU."""
    python = job.route.uses_cpu_provider and job.route.interpreter
    return _CUDA_LIBRARY_BYTES if python and installed(python, "torch/lib/*torch_cuda*") else 0
