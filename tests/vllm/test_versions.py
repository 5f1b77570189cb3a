"""The newest supported vLLM does not run on a CPU, so its source is read in place of running it."""

import ast
import functools
import os
import re
import zipfile
from pathlib import Path

import pytest
import torch
import vllm

import uqkernels.vllm
from uqkernels.errors import UnsupportedError
from uqkernels.vllm import versions
from uqkernels.vllm.device import compiled

WHEELS = Path(os.environ.get("VLLM_WHEELS", ".venv-vllm/wheels"))  # `make test-vllm` downloads it
OURS = [ast.parse(path.read_text()) for path in Path(uqkernels.vllm.__file__).parent.rglob("*.py")]


@functools.cache
def wheel():
    (path,) = WHEELS.glob(f"vllm-{versions.SUPPORTED.split()[-1]}.*.whl")
    return zipfile.ZipFile(path)


@functools.cache
def module(name):
    path = name.replace(".", "/")
    return ast.parse(wheel().read(f"{path}.py" if f"{path}.py" in wheel().namelist() else f"{path}/__init__.py"))


def parameters(node):
    if isinstance(node, ast.ClassDef):
        return [own.target.id for own in node.body if isinstance(own, ast.AnnAssign)]
    return [own.arg for own in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)]


@pytest.mark.parametrize("name", versions.RELIED_ON)
def test_each_signature_that_we_rely_on_is_there(name):
    where, _, path = name.partition(":")
    node = module(f"vllm.{where}")
    for part in path.split("."):
        node = [own for own in node.body if getattr(own, "name", None) == part][-1]
    assert versions.takes(parameters(node), versions.RELIED_ON[name])


def test_each_name_that_we_import_is_there():
    imports = [node for tree in OURS for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    wanted = [(node.module, own.name) for node in imports if node.module.startswith("vllm") for own in node.names]
    assert len(wanted) > 20
    for where, name in wanted:
        source = [module(where)]
        for node in source[0].body:
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                source.append(module(f"{where}.{node.module}" if node.level else node.module))
        assert any(re.search(rf"\b{name}\b", ast.unparse(tree)) for tree in source), (where, name)


def test_each_attribute_that_only_vllm_can_have_given_us_is_there():
    """Those that this vLLM spells somewhere, and the newest spells nowhere, are gone."""
    used = {node.attr for tree in OURS for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    words = re.compile(r"\w+")
    installed = Path(vllm.__file__).parent
    before = {word for path in installed.rglob("*.py") for word in words.findall(path.read_text())}
    after = {
        x for name in wheel().namelist() if name.endswith(".py") for x in words.findall(wheel().read(name).decode())
    }
    # `is_gpu` is ours. `versions.keeping_old_keys` names the two specs, and only 0.32 calls it.
    assert (used & before) - after - {*dir(torch.Tensor), "is_gpu"} == {"FullAttentionSpec", "SlidingWindowSpec"}


def test_graphs_are_captured_with_the_inputs_that_we_fill_and_stop_where_we_take_over():
    nodes = ast.walk(module("vllm.v1.worker.gpu.cudagraph_utils"))
    (inputs,) = (x.value for x in nodes if isinstance(x, ast.Assign) and ast.unparse(x.targets[0]) == "model_inputs")
    assert {key.value for key in inputs.keys if key} == {*compiled.ModelCall._fields[:3], "intermediate_tensors"}
    texts = {node.value for node in ast.walk(module("vllm.config.compilation")) if isinstance(node, ast.Constant)}
    assert texts >= compiled._BETWEEN_GRAPHS


def test_a_changed_signature_is_refused_at_start_up(monkeypatch):
    versions.check()
    monkeypatch.setattr("vllm.v1.core.sched.scheduler.Scheduler._free_request", lambda self, request: None)
    with pytest.raises(UnsupportedError, match=r"has changed Scheduler._free_request: .* 0.32 to 0.35"):
        versions.check()
