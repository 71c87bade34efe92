import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from edge_harness.results.history.reading import as_object, read_history
from edge_harness.results.history.writing import append
from edge_harness.results.record import Record

from ..support.commands import python

HISTORY = Path("history.jsonl")
WRITER = """
import os, signal, sys
from pathlib import Path
from edge_harness.errors import BadInput
from edge_harness.results.history.writing import append
from edge_harness.results.record import Record

def write(name, size):
    names = {"run_id": "1", "host": "h", "route": "r", "model": "m", "name": name}
    record = Record(kind="criterion", outcome="passed", evidence={"text": "é" * size}, **names)
    append(Path("history.jsonl"), record)
"""


def record(**evidence):
    names = {"run_id": "1", "host": "é", "route": "r", "model": "m", "name": "n"}
    return Record(kind="criterion", outcome="passed", evidence=evidence, **names)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("before", ['{"old": 1}\r\n', '{"old": 1}\r\n{"torn'])
def test_an_append_starts_its_own_line_in_the_files_encoding(encoding, before):
    HISTORY.write_bytes(before.encode(encoding))
    append(HISTORY, record())

    *earlier, last = HISTORY.read_text(encoding).splitlines()
    assert earlier == before.splitlines()
    assert json.loads(last)["host"] == "é"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("before", ["\ufeff", '\ufeff{"old": 1}\r\n', '{"old": 1}\r\n'])
def test_an_append_keeps_the_files_byte_order(encoding, before):
    HISTORY.write_bytes(before.encode(encoding))
    append(HISTORY, record())

    text = HISTORY.read_bytes().decode(encoding)
    assert text.startswith(before)
    assert json.loads(text.removeprefix(before))["host"] == "é"


def test_evidence_becomes_strict_json():
    append(HISTORY, record(gap=float("nan"), ids=np.arange(2), file="bad\udcff"))
    assert json.loads(HISTORY.read_bytes())["evidence"] == {
        "gap": None,
        "ids": [0, 1],
        "file": "bad?",
    }


def test_eight_writers_killed_at_random_lose_no_finished_record():
    loop = "for n in range(10**6): write(f'{sys.argv[1]}-{n}', n % 7 * 5000); print(n, flush=True)"
    command = [sys.executable, "-c", WRITER + loop]
    writers = [subprocess.Popen([*command, str(it)], stdout=subprocess.PIPE) for it in range(8)]
    try:
        firsts = [writer.stdout.readline() for writer in writers]
        generator = random.Random(0)
        for writer in generator.sample(writers, 8):
            time.sleep(generator.uniform(0, 0.06))
            writer.kill()
    finally:
        for writer in writers:
            writer.kill()
        rests = [writer.communicate()[0] for writer in writers]
    finished = {
        f"{index}-{int(number)}"
        for index in range(8)
        for number in (firsts[index] + rests[index]).split()
    }
    append(HISTORY, record())

    entries = [entry for entry, _ in read_history(HISTORY)]
    names = [entry.name for entry in entries]
    assert all(firsts)
    assert finished <= set(names)
    assert len(names) == len(set(names))
    assert names[-1] == "n"
    for entry in entries[:-1]:
        assert as_object(entry.evidence)["text"] == "é" * (int(entry.name[2:]) % 7 * 5000)
    assert all(line.count(b'"schema"') <= 1 for line in HISTORY.read_bytes().splitlines())


@pytest.mark.skipif(os.name == "nt", reason="It limits a file's size with setrlimit.")
def test_a_full_disk_leaves_no_part_of_a_record():
    script = """
import resource
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
write("before", 10)
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
try:
    write("too-large", 5000)
except BadInput as error:
    print(error)
write("after", 10)
"""
    ran = python("-c", WRITER + script)

    assert "Cannot write the history history.jsonl (File too large)" in ran.stdout
    lines = HISTORY.read_bytes().splitlines()
    assert [json.loads(line)["name"] for line in lines] == ["before", "after"]
