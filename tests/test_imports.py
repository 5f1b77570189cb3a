import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "uqkernels"
# A module may import from its own level or a lower one.
LEVELS = [
    {"errors"},
    {"ops", "images", "text", "_ray"},
    {"hf"},
    {"vauq", "tlc"},
    {"baselines"},
    {"evaluation", "serving"},
    {"cli"},
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in () if own.startswith("__") else imports(path):
            top, _, rest = name.partition(".")
            assert (own, top) != ("ops", "transformers"), path
            if top == "uqkernels" and rest != "__version__":
                assert LEVEL[rest.split(".")[0]] <= LEVEL[own], f"{path} imports {name}"


def test_runs_without_triton_extras_or_the_extension():
    absent = ["triton", "flash_attn", "sklearn", "scipy", "pyarrow", "datasets", "matplotlib", "fastapi", "ray", "peft"]
    program = f"""
import sys
sys.modules.update(dict.fromkeys({[*absent, "uqkernels.ops._C"]}))
import uqkernels as uq
from tests import tiny
from uqkernels.cli import main
for _ in range(2):
    uq.generate(tiny.build(), tiny.batch(), max_new_tokens=2)
sys.exit(main(["doctor"]))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=PACKAGE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("extension is not available") == 1
    assert "Triton is not installed" in done.stdout
