"""Import rules that depend on what runs. pyproject.toml has the static ones, for import-linter."""

import ast
import sys
import tomllib
from collections import Counter
from importlib import metadata

import grimp
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from edge_harness.routes.registry import installed_routes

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
        *("numpy", "onnx", "onnx_ir", "onnxruntime", "onnxruntime_genai", "windowsml"),
        *("torch", "torch_directml", "transformers", "vllm", "psutil"),
        *("piper", "soxr"),
    }


def package_names(requirements):
    return {canonicalize_name(Requirement(each).name) for each in requirements}


def undeclared(files, requirements):
    """Return the modules that the files import and that none of the requirements provides."""
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_bytes()))]
    imported = [it.name for node in nodes if isinstance(node, ast.Import) for it in node.names]
    imported += [it.module for it in nodes if isinstance(it, ast.ImportFrom) and not it.level]
    own = {"edge_harness", "tests", "integration", "benchmarks", *sys.stdlib_module_names}
    own |= {path.stem for path in files if "edge_harness" not in path.relative_to(ROOT).parts}
    declared, providers = package_names(requirements), metadata.packages_distributions()
    return {
        module
        for module in {name.partition(".")[0] for name in imported} - own
        if declared.isdisjoint(map(canonicalize_name, providers.get(module, [module])))
    }


def test_every_import_is_declared_and_pinned():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    core = project["dependencies"]
    extras = [it for extra in project["optional-dependencies"].values() for it in extra]
    routes = [it for route in installed_routes().values() for it in route.requirements]
    routes.append("piper")  # The module of piper-tts, which only the phonemiser's environment has.
    runtimes = set((ROOT / "edge_harness/worker/runtimes").rglob("*.py"))
    controller = {*ROOT.glob("edge_harness/**/*.py"), *ROOT.glob("acceptance/*.py")} - runtimes
    folders = ("tests", "integration", "benchmarks")
    tests = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    # A task imports its extra only when it reads a sample, and only --ssh imports its own.
    core += [
        it for name in ("speech", "vision", "ssh") for it in project["optional-dependencies"][name]
    ]

    assert undeclared(controller, core) == set()
    assert undeclared(controller, [it for it in core if not it.startswith("yarl")]) == {"yarl"}
    assert undeclared([*runtimes, *tests, *ROOT.glob(".ci/*.py")], core + extras + routes) == set()
    pinned = package_names(it for it in pins if not it.startswith("#"))
    assert package_names(core + extras) - pinned == {"edge-harness"}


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
