"""A script that describes its interpreter, and imports the modules named in its arguments.

It uses only the standard library, so that it also runs where a worker cannot.
"""

import importlib
import json
import platform
import sys
import sysconfig

DESCRIPTION_PREFIX = "edge-harness interpreter: "


def main() -> None:
    from importlib import metadata

    problem = None
    for name in sys.argv[1:]:
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            problem = f"cannot import {name} ({type(error).__name__}: {error})"
            break
    # On Windows, platform.machine() gives the host's processor even for an emulated Python.
    built_for = sysconfig.get_platform().split("-")[-1] if sys.platform == "win32" else None
    answer = {
        "version": sys.version_info[:2],
        "system": platform.system(),
        "machine": built_for or platform.machine(),
        "packages": {str(it.metadata["Name"]): str(it.version) for it in metadata.distributions()},
        "import_problem": problem,
    }
    print(f"\n{DESCRIPTION_PREFIX}{json.dumps(answer)}", flush=True)


if __name__ == "__main__":
    del sys.path[0]  # The worker's modules must not hide a runtime's modules.
    main()
