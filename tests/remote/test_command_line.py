"""Which files --ssh sends, and what it refuses, before any connection is made."""

import shutil
from pathlib import Path

import pytest

from edge_harness.errors import BadInput, Refused
from edge_harness.remote.agent.files import files_in
from edge_harness.remote.command_line import CommandLine
from edge_harness.remote.packages import BoardPython

from ..support import graphs
from ..support.commands import harness
from ..support.task_models import write_colour_graph

TOKEN = "hf_0123456789abcdefghijklmnop"


def line_of(command, *words):
    return CommandLine(command, [*command.split(), *map(str, words)], {"--chat"})


def sent(line):
    return {path.relative_to(Path.cwd()).as_posix() for path in line.inputs if path.exists()}


def touch(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def test_only_local_paths_are_rewritten_and_the_laptops_options_are_dropped():
    touch("a.gguf", "b.gguf", "README.md")
    line = line_of(
        "ab",
        *("--ssh", "pi", "--json=-", "--history", "h.jsonl", "--model", "a.gguf", "--chat"),
        *("--a", f"model={Path('b.gguf').absolute()}", "--b=model=/on/the/board.gguf"),
        *("--reference", "org/name", "--provider-dir", Path.cwd(), "--prompt", "README.md"),
    )

    assert line.words(lambda path: f"BOARD/{path.name}") == [
        *("--model=a.gguf", "--chat", "--a=model=BOARD/b.gguf", "--b=model=/on/the/board.gguf"),
        *("--reference=org/name", f"--provider-dir={Path.cwd()}", "--prompt=README.md"),
    ]
    assert sent(line) == {"a.gguf", "b.gguf"}


def test_a_model_file_takes_only_its_own_files_along():
    graphs.dense("g/m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    write_colour_graph(Path("c"))
    parts = {f"q-0000{number}-of-00002.gguf" for number in (1, 2)}
    whisper = {f"w/{it}_model{kind}.onnx" for it in ("encoder", "decoder") for kind in ("", "_q4")}
    touch(*parts, *whisper, "w/encoder_model_fp16.onnx", "g/other.onnx", "c/credentials.json")

    assert sent(line_of("place", "g/m.onnx")) == {"g/m.onnx", "g/m.data"}
    assert sent(line_of("accept", "--model=c/model.onnx")) == {
        *("c/model.onnx", "c/config.json", "c/preprocessor_config.json")
    }
    assert sent(line_of("accept", "--model", min(parts))) == parts
    assert sent(line_of("accept", "--model=w/encoder_model_q4.onnx")) == whisper


def test_a_folder_is_listed_without_hidden_files_keys_and_loops():
    touch("d/a.txt", "d/sub/b.txt", "d/.env", "d/.git/config", "d/id_ed25519", "d/sub/tls.pem")
    Path("d/sub/up").symlink_to(Path("d").absolute())

    assert list(files_in(Path("d"))) == ["a.txt", "sub/b.txt"]


def test_a_toml_file_takes_its_relative_files_along_and_refuses_absolute_ones():
    touch("p/voice.onnx", "p/voice.onnx.json", "common/texts.txt", "p/venv/python")
    stages = (
        '[[stages]]\nmodel = "voice.onnx"\npython = "venv/python"\ndata = "../common/texts.txt"\n'
    )
    Path("p/chain.toml").write_text(stages + '[[stages]]\nmodel = "/on/the/board"', "utf-8-sig")

    assert sent(line_of("accept", "--pipeline=p/chain.toml")) == {
        *("p/chain.toml", "p/voice.onnx", "p/voice.onnx.json", "common/texts.txt")
    }
    Path("p/chain.toml").write_text(f"model = ['{Path('p/voice.onnx').absolute()}']")
    with pytest.raises(BadInput, match="relative to that file"):
        line_of("accept", "--host-profile=p/chain.toml")


def test_each_side_and_stage_chooses_the_routes_to_install():
    stages = ['model = "a.gguf"', 'model = "b"\nroute = "ort-qnn"', 'url = "localhost:8000"']
    Path("chain.toml").write_text("".join(f"[[stages]]\n{it}\n" for it in stages))
    touch("q4.gguf")
    sides = line_of("ab", "--a=python=/own/python", "--b=think.model=q4.gguf", "--b=route=ort-dml")

    assert line_of("accept").route_choices == [{}]
    assert line_of("accept", "--pipeline=chain.toml").route_choices == [
        *({"model": "a.gguf"}, {"model": "b", "route": "ort-qnn"})
    ]
    assert (sides.route_choices, sent(sides)) == (
        [{"route": "ort-dml"}, {"model": "q4.gguf"}],
        {"q4.gguf"},
    )


@pytest.mark.parametrize(
    "words",
    [
        ["--url", "http://me:hunter2@server:8000"],
        ["--url=me:hunter2@server:8000"],
        ["--a", "env=API_KEY=hunter2"],
        ["--label", "api_key=hunter2"],
        ["--prompt", f"Say {TOKEN}"],
        ["--", "client", "--api-key", "hunter2"],
        ["--host-profile=secret.toml"],
    ],
)
def test_a_secret_is_refused_and_not_repeated(words, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    Path("secret.toml").write_text('[routes.ort-cpu]\nenv = { HF_TOKEN = "hunter2" }')

    with pytest.raises(BadInput, match="sends no secret") as refused:
        line_of("gate", *words)
    assert "hunter2" not in str(refused.value)


def test_ordinary_text_is_not_taken_for_a_secret():
    words = ["--prompt=Sort with key=len, and mail me:ann@example.org", "--label=first_token_ms=5"]
    words += ["--model=org/name:Q4_K_M", "--limit=ttft_s.p95<0.5", "--max-tokens=5"]

    assert line_of("run", *words).words(str) == words


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--ssh=-oProxyCommand=x"], "takes [USER@]HOST"),
        (["--ssh=me:hunter2@board"], "with no password"),
        (["--ssh=board:2222"], "takes [USER@]HOST"),
        (["--ssh-config=none"], "needs --ssh"),
        (["--ssh=a", "--ssh-config=missing"], "There is no file missing"),
        (["--ssh=a", "--ssh=b", "--host=one"], "several hosts one name"),
        (["--ssh=a"], "Install the OpenSSH client"),
    ],
)
def test_bad_options_are_refused_before_connecting(options, said, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    ran = harness("accept", *options)

    assert ran.status == 2
    assert said in ran.json["error"]["message"]
    assert "hunter2" not in ran.stderr


@pytest.mark.parametrize(
    ("system", "machine", "libc", "platform"),
    [
        ("Linux", "aarch64", ("glibc", "2.35"), "aarch64-manylinux_2_35"),
        ("Linux", "aarch64", ("glibc", "2.41"), "aarch64-manylinux_2_40"),
        ("Linux", "x86_64", ("", ""), "x86_64-unknown-linux-musl"),
        ("Windows", "arm64", ("", ""), "aarch64-pc-windows-msvc"),
        ("Darwin", "arm64", ("", ""), "aarch64-apple-darwin"),
    ],
)
def test_wheels_are_chosen_for_the_boards_platform(system, machine, libc, platform):
    assert BoardPython("python", "3.11.2", system, machine, True, libc).uv_platform == platform


def test_a_32_bit_system_on_a_64_bit_kernel_is_refused():
    python = BoardPython("python", "3.11.2", "Linux", "aarch64", False, ("glibc", "2.36"))

    with pytest.raises(Refused, match="32-bit Linux"):
        assert python.uv_platform
