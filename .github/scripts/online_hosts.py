"""Remove the hosts whose runners are offline from a job matrix.

    online_hosts.py MATRIX RUNNERS      RUNNERS has one of GitHub's runner objects on each line

GitHub keeps a job for an offline runner queued for 24 hours, and the report would wait for it.
"""

import json
import sys
from pathlib import Path


def is_offline(job: dict, runners: list[dict]) -> bool:
    """Return whether the job's runners are all offline. A runner that is not listed may be up."""
    wanted = {label.lower() for label in job["labels"]}
    own = [it for it in runners if wanted <= {label["name"].lower() for label in it["labels"]}]
    return bool(own) and all(runner["status"] == "offline" for runner in own)


def main(matrix: Path, listing: Path) -> None:
    runners = [json.loads(line) for line in listing.read_text().splitlines()]
    online = []
    for job in json.loads(matrix.read_text())["include"]:
        if is_offline(job, runners):
            print(f"::warning::{job['host']} is offline, so the report will show it as missing.")
        else:
            online.append(job)
    matrix.write_text(json.dumps({"include": online}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
