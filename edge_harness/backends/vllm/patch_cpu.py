"""A script that corrects vLLM 0.32.0 for CPUs without Triton, such as every Arm CPU.

vLLM's replacement for its slot-mapping kernel has two parameters that the caller no longer passes,
so the first request fails. The script runs in the interpreter that has vLLM.
"""

import importlib.util
import sys
from pathlib import Path

_EDITS = {
    "    block_size: int,\n    slot_mapping:": "    slot_mapping:",
    "    BLOCKS_PER_KV_BLOCK: int = 1,\n": "",
    "    if BLOCKS_PER_KV_BLOCK != 1:\n": "",
    "        assert block_size * BLOCKS_PER_KV_BLOCK == KV_CACHE_BLOCK_SIZE\n": "",
    "slot_mapping,\n        block_size,\n": "slot_mapping,\n        KV_CACHE_BLOCK_SIZE,\n",
}


def main() -> None:
    found = importlib.util.find_spec("vllm")
    if not (found and found.origin):
        sys.exit("This interpreter has no vLLM. Run the script with the interpreter that has it.")
    path = Path(found.origin).parent / "utils" / "cpu_triton_utils.py"
    source = path.read_text(encoding="utf-8")
    for old, new in _EDITS.items():
        if old not in source:
            sys.exit(f"{path} is already corrected, or is not from vLLM 0.32.0. It is unchanged.")
        source = source.replace(old, new, 1)
    path.unlink()  # uv installs hard links to its cache, which other environments share.
    path.write_text(source, encoding="utf-8")


if __name__ == "__main__":
    main()
