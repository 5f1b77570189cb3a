"""The package's layers, and what importing it loads and registers."""

import ast
import functools
import graphlib
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "uqkernels"
# A module may import from its own folder, and from those on the lines below it.
ORDER = [
    {"__main__"},
    {"cli"},
    {"vllm"},
    {"serving", "evaluation"},
    {"api"},
    {"baselines", "tlc"},
    {"scoring"},
    {"hf", "view"},
    {"engine"},
    {"ops"},
    {"files", "text"},
    {"errors"},
]
LEVEL = {name: -line for line, names in enumerate(ORDER) for name in names}
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
OURS = sorted(FILES.keys() - {"uqkernels"})


def python(program):
    done = subprocess.run([sys.executable, "-c", program], cwd=PACKAGE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@functools.cache
def imports(module):
    """What `module` imports anywhere, in functions and for type checking too, with the packages on the way."""
    names = [module]
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    found = set()
    for name in names:
        parts = name.split(".")
        if parts[0] != "uqkernels":
            found.add(parts[0])
        elif name == "uqkernels" or (parts[1] not in LEVEL and parts[1] != "__version__"):
            found.add("uqkernels")  # a public name, which may come from any level
        else:
            found |= {".".join(parts[:stop]) for stop in range(2, len(parts) + 1)} & FILES.keys()
    return found - {module}


def reached(module):
    """All that `module` imports, directly or not, each with a chain of imports that leads to it."""
    chains, queue = {module: module}, [module]
    for one in queue:
        for name in sorted(imports(one) - chains.keys()) if one in FILES else ():
            chains[name] = f"{chains[one]} -> {name}"
            queue.append(name)
    return chains


def folder(module):
    return module.split(".")[1]


def test_imports_go_down():
    for module in OURS:
        for name, chain in reached(module).items():
            if name in OURS and folder(name) != folder(module):
                assert LEVEL[folder(name)] < LEVEL[folder(module)], chain
                assert (folder(module), folder(name)) != ("vllm", "evaluation"), chain


def test_no_module_imports_itself_by_way_of_others():
    """A package is loaded before its modules, so it only counts where a module takes a name from it."""
    graph = {module: set() for module in FILES}
    for module, path in FILES.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module in FILES:
                named = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in FILES else node.module for name in named}
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(("own", "other"), [("tests", "bench"), ("bench", "tests")])
def test_tests_and_benchmarks_do_not_import_each_other(own, other):
    pattern = re.compile(rf"^\s*(from|import) {other}\b", re.MULTILINE)
    assert not [path for path in (PACKAGE.parent / own).rglob("*.py") if pattern.search(path.read_text())]


def test_errors_is_the_only_loose_module():
    assert {path.stem for path in PACKAGE.glob("[!_]*.py")} | {path.stem for path in PACKAGE.glob("_[!_]*.py")} == {
        "errors"
    }


def test_nothing_below_hf_reaches_transformers():
    assert "transformers" in reached("uqkernels.api.generating")
    for module in OURS:
        if LEVEL[folder(module)] < LEVEL["hf"] or folder(module) == "view":
            assert reached(module).get("transformers") is None


@pytest.mark.parametrize("package", ["uqkernels", "uqkernels.tlc", "uqkernels.vllm"])
def test_every_lazy_name_loads(package):
    module = importlib.import_module(package)
    assert module.__all__ and all(getattr(module, name) is not None for name in module.__all__)
    assert not hasattr(module, "misspelt")


def test_the_package_and_the_ops_load_only_what_they_need():
    python("""
import sys
import uqkernels.tlc
for module in (uqkernels, uqkernels.tlc):
    assert set(module.__all__) <= set(dir(module))
assert not {"torch", "transformers"} & sys.modules.keys()
import uqkernels.ops, torch
uqkernels.ops.token_stats(torch.zeros(1, 4))
assert torch.ops.uqkernels.token_stats and "transformers" not in sys.modules
""")


@pytest.mark.slow
def test_any_order_of_imports_registers_the_backend_and_the_operators():
    """The backend, or one of its own imports, may be what first imports transformers. Each is tried first."""
    below = [name for name in reached("uqkernels.hf.backend") if name.startswith("uqkernels.hf.")]
    orders = [
        "import uqkernels; import transformers.modeling_utils",
        "import transformers.modeling_utils; import uqkernels",
        *(f"import {name}; import transformers.modeling_utils" for name in below),
    ]
    # The forks share the seconds that torch takes to import.
    python(f"""
import os
import torch, torch._dynamo
for order in {orders}:
    if not os.fork():
        exec(order)
        from transformers import AttentionInterface, AttentionMaskInterface
        assert "uqkernels" in AttentionInterface() and "uqkernels" in AttentionMaskInterface()
        assert torch.ops.uqkernels.attention
        os._exit(0)
    assert os.wait()[1] == 0, order
""")


def test_runs_without_triton_extras_or_the_extension():
    absent = ["triton", "flash_attn", "sklearn", "scipy", "pyarrow", "datasets", "matplotlib", "fastapi", "ray", "peft"]
    done = python(f"""
import sys
sys.modules.update(dict.fromkeys({[*absent, "uqkernels.ops._C"]}))
import uqkernels as uq
import torch
assert torch.ops.uqkernels.attention
from tests.support import tiny
from uqkernels.cli import main
for _ in range(2):
    uq.generate(tiny.build(), tiny.batch(), max_new_tokens=2)
sys.exit(main(["doctor"]))
""")
    assert done.stderr.count("extension is not available") == 1
    assert "Triton is not installed" in done.stdout
