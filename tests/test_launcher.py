import importlib.util
import shutil
import subprocess

import pytest

from .support.commands import ROOT


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    """run.py in a checkout of its own, with pip and pytest noted instead of run."""
    for name in ("run.py", "constraints.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    spec = importlib.util.spec_from_file_location("launcher", tmp_path / "run.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.ran, module.pip_status = [], 0

    def call(command, **_):
        module.ran.append(command[2:])
        if command[2] == "venv":
            module.PYTHON.parent.mkdir(parents=True)
            module.PYTHON.touch()
        if "--version" in command:
            return int(not module.PYTHON.exists())
        return module.pip_status if "install" in command else 0

    monkeypatch.setattr(subprocess, "call", call)
    monkeypatch.setattr("os.execv", lambda *_: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("sys.argv", ["run.py", "-m", "m0 and not parity"])
    return module


def installs(launcher):
    launcher.ran.clear()
    launcher.main()
    assert launcher.ran[-1] == ["pytest", "-m", "m0 and not parity"]
    return any("install" in command for command in launcher.ran)


def test_it_installs_once_and_again_when_the_versions_change(launcher, tmp_path):
    assert installs(launcher)
    assert not installs(launcher)
    (tmp_path / "constraints.txt").write_text("numpy==2.0.0\n")
    assert installs(launcher)


def test_a_failed_install_is_tried_again(launcher):
    launcher.pip_status = 1
    with pytest.raises(SystemExit, match="pip failed"):
        launcher.main()
    launcher.pip_status = 0
    assert installs(launcher)


@pytest.mark.parametrize(("built_for", "has_pytorch"), [("win-amd64", True), ("win-arm64", False)])
def test_without_a_pytorch_wheel_the_rest_is_installed(
    launcher, monkeypatch, capsys, built_for, has_pytorch
):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    monkeypatch.setattr("platform.machine", lambda: "ARM64")  # The same for an emulated Python.
    monkeypatch.setattr("sys.version_info", (3, 12, 0))
    monkeypatch.setattr("sysconfig.get_platform", lambda: built_for)

    assert installs(launcher)
    assert ("export" in launcher.ran[-2][-1]) == has_pytorch
    assert ("are unverified" in capsys.readouterr().err) != has_pytorch


def test_a_python_without_wheels_is_refused(launcher, monkeypatch):
    monkeypatch.setattr("sys.version_info", (3, 10, 0))

    with pytest.raises(SystemExit, match=r"this is Python 3\.10; use Python 3\.1"):
        launcher.main()


def test_a_platform_without_any_runtime_is_refused(launcher, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")

    with pytest.raises(SystemExit, match=r"no wheels for Darwin x86_64.*pip install"):
        launcher.main()
    assert launcher.ran == []
