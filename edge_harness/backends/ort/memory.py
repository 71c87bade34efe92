"""ONNX Runtime's memory model."""

from ...models.checkpoint import VALUE_BYTES, Checkpoint
from ...models.decoder import ExportedDecoder
from ...planning.budget import (
    FLOAT32,
    SLACK,
    Budget,
    Job,
    attention_bytes,
    step_bytes,
    with_overheads,
)
from ...routes.route import EXPORTER
from .routes import export_target

_INT4 = 0.5 + FLOAT32 / 32  # int4 has a scale for every 32 weights.
_INT4_PACKING = 0.2  # ONNX Runtime adds a sum beside each scale.


def decoder_budget(job: Job, growing_cache: bool = False) -> Budget:
    """Return the budget of an exported decoder. For a checkpoint, estimate its future export."""
    weights, dtype, workload = job.weights, job.dtype, job.workload
    assert isinstance(weights, Checkpoint | ExportedDecoder)
    sizes, context, chunk = weights.architecture, workload.max_model_len, workload.chunk
    weight_bytes = _INT4 if dtype == "int4" else VALUE_BYTES.get(dtype, FLOAT32)
    copy = embedding = int(sizes.embedding_values * weight_bytes)
    if isinstance(weights, Checkpoint):
        rotary_tables = sizes.context_limit * sizes.head_dim * FLOAT32
        stored = int(weights.parameters * weight_bytes) + weights.packed_bytes + rotary_tables
        on_cpu = export_target(job.route) == "cpu"
        value_bytes, logit_rows = VALUE_BYTES.get(dtype, FLOAT32 if on_cpu else 2), 1
    else:
        stored, value_bytes = weights.stored_bytes, weights.kv_value_bytes
        logit_rows = chunk if weights.logits_for_every_token else 1
        growing_cache |= not weights.layout.shares_cache
        # Weights stored inside the graph file are in memory twice while the file is parsed.
        copy += weights.graph.stat().st_size
    if dtype == "int4":  # The memory-mapped embedding also stays in memory.
        stored += int(stored * _INT4_PACKING) + embedding
    # A growing KV cache is copied at each step, so the old and new copies exist together.
    caches = workload.max_num_seqs * (2 * SLACK if growing_cache else 1)
    # On the calibrated platform, attention is tiled and never stores the full score matrix.
    is_tiled = job.is_calibrated and not growing_cache
    attention = 0 if is_tiled else attention_bytes(sizes, chunk, context)
    # The KV buffers cover the full context, even in sliding-window layers.
    per_token = sizes.kv_bytes_per_token(value_bytes)
    cache = per_token * context + sizes.linear_layers * sizes.state_bytes
    budget = Budget(
        # A tied embedding is stored once, but the output head makes a reordered copy.
        weights_bytes=stored + (embedding if sizes.tied_embeddings else 0),
        kv_bytes_per_token=per_token,
        kv_bytes=cache * caches,
        activation_bytes=SLACK * (step_bytes(sizes, chunk) + attention),
        logits_bytes=SLACK * logit_rows * sizes.vocabulary * FLOAT32 * workload.max_num_seqs,
    )
    return with_overheads(job, budget, copy)


def export_bytes(checkpoint: Checkpoint, dtype: str) -> int:
    """Return the RAM that an export needs.

    The exporter keeps the checkpoint and a float32 graph in memory. Quantising needs one more copy.
    """
    copies = 2.5 if dtype == "int4" else 1.5
    return EXPORTER.runtime_reserve + int(checkpoint.bytes_as("float32") * copies)
