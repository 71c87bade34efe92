"""Convert the plan to vLLM's arguments, for both the engine and the plain runtime."""

import os
import platform
import sys
from typing import Any

from ...wire.calls import LoadVllm


def engine_arguments(load: LoadVllm) -> dict[str, Any]:
    """Return vLLM's arguments, and set the environment variables for vLLM's child processes."""
    _keep_to_loopback()
    os.environ.pop("VLLM_CPU_KVCACHE_SPACE", None)  # This variable would override the plan.
    if load.provider.name == "cpu":
        _bind_threads(load.threads)
    else:
        _choose_gpu(int(load.provider.device.id))
    arguments = {
        "model": load.folder,
        "dtype": load.dtype,
        "max_model_len": load.max_length,
        "max_num_seqs": load.sequences,
        "max_num_batched_tokens": max(load.chunk_tokens, load.sequences),
        "kv_cache_memory_bytes": load.kv_bytes,
        # With an explicit KV cache size, this value only sets how much memory must be free. The
        # plan has already checked the free memory.
        "gpu_memory_utilization": 0.01,
        "cpu_offload_gb": load.offload_bytes / 2**30,
        "enforce_eager": not (load.cuda_graphs or load.compile),
        "generation_config": "vllm",
        "max_logprobs": -1,  # No limit.
        "load_format": "safetensors",
        "skip_tokenizer_init": True,
        "worker_extension_cls": f"{__package__}.extension.Observer",
    }
    if load.cuda_graphs or load.compile:
        # Capture only decode steps, because the trace cannot see operators in a CUDA graph.
        captured = {"cudagraph_mode": "FULL_DECODE_ONLY" if load.cuda_graphs else "NONE"}
        arguments["compilation_config"] = captured if load.compile else {**captured, "mode": 0}
    return arguments


def _keep_to_loopback() -> None:
    if sys.platform != "win32":
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")


def _bind_threads(threads: int) -> None:
    """Bind one thread to each physical core of a NUMA node, if a core stays free for vLLM."""
    from vllm.utils.cpu_resource_utils import get_allowed_cpu_list

    allowed = get_allowed_cpu_list()
    cores = {it.physical_core: it.id for it in allowed if it.numa_node == allowed[0].numa_node}
    chosen = ",".join(map(str, list(cores.values())[:threads]))
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", chosen if threads < len(cores) else "nobind")
    os.environ["OMP_NUM_THREADS"] = str(threads)


def _choose_gpu(index: int) -> None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    if "microsoft" in platform.release().lower():
        os.environ.setdefault("VLLM_WSL2_ENABLE_PIN_MEMORY", "1")
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
