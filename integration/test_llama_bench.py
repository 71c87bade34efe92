"""Import what the real llama-bench writes."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import harness


def test_every_format_is_imported_or_refused_by_name(built):
    folder = built("llama-server")
    command = [folder / "env/bin/llama-bench", "-m", folder / "Q8_0.gguf", "--no-warmup"]
    command += ["-t", "1", "-p", "0", "-n", "1", "-r", "2"]
    for out, err in (("json", "csv"), ("md", "sql")):
        with Path(out).open("w") as stdout, Path(err).open("w") as stderr:
            subprocess.run(
                [*command, "-o", out, "-oe", err], stdout=stdout, stderr=stderr, check=True
            )
    (theirs,) = json.loads(Path("json").read_text())
    full, _, mean, _ = harness("history", "import", "json", "csv").json["records"]

    assert full["metrics"]["decode_tok_s"]["values"] == pytest.approx(theirs["samples_ts"], 1e-4)
    assert mean["metrics"]["decode_tok_s"]["values"] == [1e9 / theirs["avg_ns"]]
    assert full["params"] == mean["params"]
    assert (full["params"]["dtype"], full["params"].get("config")) == ("q8_0", None)
    for name in ("md", "sql"):
        assert "-o json" in harness("history", "import", name).json["error"]["message"]
