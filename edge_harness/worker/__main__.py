"""The worker script: `python __main__.py` serves a controller, and `... inspect` lists devices."""

import importlib
import sys
import types
from pathlib import Path

if __name__ in ("__main__", "__mp_main__"):  # "__mp_main__" is a process that the runtime spawned.
    # Import this folder as a separate package. A parent folder on sys.path would expose the
    # controller's site-packages, and this folder on sys.path would shadow other modules.
    folder = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    package = sys.modules["edge_worker"] = types.ModuleType("edge_worker")
    package.__path__ = [str(folder)]
if __name__ == "__main__":
    entry = "inspection" if sys.argv[1:] == ["inspect"] else "serve"
    importlib.import_module(f"edge_worker.{entry}").main()
