"""Run model.onnx on inputs.npz, and compare its outputs with expected.npz.

    python reproduce.py [PROVIDER_LIBRARY]

This needs only numpy and ONNX Runtime with the provider that setup.json names. Give the provider's
library if it is a plugin without a Python package. The exit status is 1 if an output is wrong.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

FOLDER = Path(__file__).parent
MASKED = -1e4


def open_session(setup: dict[str, Any]) -> ort.InferenceSession:
    name, options, providers = setup["provider"], ort.SessionOptions(), None
    if not setup["optimise"]:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = name != "DmlExecutionProvider"
    if name == "CUDAExecutionProvider" and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    if name in ort.get_available_providers():
        providers = [(name, setup["options"])]
    else:
        if not (sys.argv[1:] or setup["plugin"]):
            sys.exit(f"This ONNX Runtime has no {name}. Give the provider's library.")
        paths = sys.argv[1:] or [importlib.import_module(setup["plugin"]).get_library_path()]
        ort.register_execution_provider_library(name, paths[0])
        devices = [it for it in ort.get_ep_devices() if it.ep_name == name]
        options.add_provider_for_devices([devices[int(setup["device_id"])]], setup["options"])
    path = str(FOLDER / "model.onnx")
    session = ort.InferenceSession(path, options, providers=providers, enable_fallback=False)
    if name not in session.get_providers():
        sys.exit(f"{name} did not start, so nothing was reproduced.")
    return session


def snr_db(actual: Any, wanted: Any) -> float:
    if actual.shape != wanted.shape:
        return -np.inf
    is_quantised = wanted.dtype.kind in "iu" and wanted.itemsize <= 2
    actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
    # Masks, and infinities or NaN that both sides have, say nothing about the other values.
    is_masked = (
        (wanted <= MASKED) & (actual <= MASKED) & ((wanted == wanted.min()) | (wanted < -6e4))
    )
    same = (actual == wanted) | (np.isnan(actual) & np.isnan(wanted))
    counts = ~(is_masked | (same & ~np.isfinite(wanted)))
    if same[counts].all():
        return np.inf
    signal = wanted[counts] - (wanted.mean() if is_quantised else 0)
    with np.errstate(all="ignore"):
        ratio = np.linalg.norm(signal) / np.linalg.norm(actual[counts] - wanted[counts])
        return float(20 * np.log10(ratio))


def main() -> int:
    ort.disable_telemetry_events()
    setup = json.loads((FOLDER / "setup.json").read_text(encoding="utf-8"))
    inputs, expected = (dict(np.load(FOLDER / f"{it}.npz")) for it in ("inputs", "expected"))
    print(f"onnxruntime {ort.__version__}, {setup['provider']}", flush=True)
    session, least_db, status = open_session(setup), setup["min_snr_db"], 0
    for _ in range(setup["runs"]):
        outputs = session.run(list(expected), inputs)
    for (name, wanted), actual in zip(expected.items(), outputs, strict=True):
        is_right = (seen_db := snr_db(actual, wanted)) >= least_db
        print(
            f"{'correct' if is_right else 'WRONG'}: {name!a}, {seen_db:.1f} dB (min {least_db:.3g})"
        )
        status |= not is_right
    return status


if __name__ == "__main__":
    sys.exit(main())
