"""Import rules that depend on what runs. pyproject.toml has the static ones, for import-linter."""

from .support.commands import python

HEAVY = {"numpy", "onnx", "psutil", "msgspec", "huggingface_hub", "aiohttp", "rich"}


def modules_loaded_by(code):
    done = python("-c", f"import sys; {code}; print(*sys.modules)")
    assert done.status == 0, done.stderr
    return set(done.stdout.split())


def test_loading_the_plugin_imports_nothing_heavy():
    loaded = modules_loaded_by("import edge_harness.plugin, edge_harness.cli.main")

    assert "edge_harness.plugin.hooks" in loaded
    assert not loaded & HEAVY


def test_every_public_name_resolves():
    import edge_harness

    assert [getattr(edge_harness, name).__name__ for name in edge_harness.__all__] == (
        edge_harness.__all__
    )
