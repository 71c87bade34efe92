"""Import rules that depend on what runs. pyproject.toml has the static ones, for import-linter."""

import ast
import sys
from collections import Counter

import grimp

from .support.commands import ROOT, python

HEAVY = {"numpy", "onnx", "psutil", "msgspec", "huggingface_hub", "aiohttp", "rich"}


def modules_loaded_by(code):
    done = python("-c", f"import sys; {code}; print(*sys.modules)")
    assert done.status == 0, done.stderr
    return set(done.stdout.split())


def test_loading_the_plugin_imports_nothing_heavy():
    loaded = modules_loaded_by("import edge_harness.plugin, edge_harness.cli.main")

    assert "edge_harness.plugin.hooks" in loaded
    assert not loaded & HEAVY


def test_loading_the_backends_imports_no_runtime_and_no_http_client():
    loaded = modules_loaded_by("from edge_harness.routes.table import load_config; load_config({})")

    assert "edge_harness.backends.server.backend" in loaded
    assert not loaded & {"onnx", "aiohttp", "tokenizers", "huggingface_hub"}


def test_the_worker_needs_only_numpy_and_its_runtime():
    graph = grimp.build_graph("edge_harness", include_external_packages=True, cache_dir=None)
    worker = graph.find_descendants("edge_harness.worker")
    shared = worker - graph.find_descendants("edge_harness.worker.runtimes")

    def needs(modules):
        imported = {it for each in modules for it in graph.find_modules_directly_imported_by(each)}
        return imported - worker - sys.stdlib_module_names

    assert needs(shared) == {"numpy"}
    assert needs(worker) <= {
        *("numpy", "onnx", "onnxruntime", "onnxruntime_genai", "windowsml"),
        *("torch", "torch_directml", "transformers", "vllm", "psutil"),
    }


def test_type_names_are_unique():
    trees = (ast.parse(path.read_bytes()) for path in (ROOT / "edge_harness").rglob("*.py"))
    classes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    counts = Counter(node.name for node in classes)

    assert counts["Backend"] == 1
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_public_name_resolves():
    import edge_harness

    assert [getattr(edge_harness, name).__name__ for name in edge_harness.__all__] == (
        edge_harness.__all__
    )
