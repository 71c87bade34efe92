"""The names of the weights' data types, including GGUF's quantisations."""

import re

DTYPES = ("auto", "float32", "bfloat16", "float16", "int4", "a8w8", "a16w8")
KV_DTYPES = ("float16", "bfloat16", "float32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")

_GGUF_FLOATS = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_GGUF_QUANTISATION = re.compile(
    r"q[1458]_0|q[45]_1|q[2-6]_k(_[sml])?|iq[1-4]_(xxs|xs|s|m|nl)|tq[12]_0|mxfp4(_moe)?|nvfp4"
)


def dtype_name(gguf_type: str) -> str:
    """Return the harness's name for a GGUF type: `q4_k_m` for Q4_K_M, and `float16` for F16."""
    return _GGUF_FLOATS.get(gguf_type.lower(), gguf_type.lower())


def gguf_type(dtype: str) -> str:
    """Return llama.cpp's name for a type, which undoes `dtype_name`."""
    return next((short for short, name in _GGUF_FLOATS.items() if name == dtype), dtype)


def parse_kv_dtype(value: object) -> str:
    if (name := dtype_name(str(value))) not in KV_DTYPES:
        raise ValueError(f"one of {', '.join(KV_DTYPES)}")
    return name


def parse_dtype(value: object) -> str:
    name = dtype_name(str(value))
    if name not in DTYPES and not _GGUF_QUANTISATION.fullmatch(name):
        raise ValueError(f"one of {', '.join(DTYPES)}, or a GGUF quantisation such as q4_k_m")
    return name
