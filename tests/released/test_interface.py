"""The first promise: a call or a command line that worked with the release still means the same."""

import pytest

from tests.released import interface
from tests.released.conftest import INTERFACE
from uqkernels.cli import main


def accepts_every_call(new, old):
    """Whether the parameters `new` take every call that `old` took, as `interface` writes them."""
    if old is None:
        return True
    if new is None:
        return False
    positional = old[: old.index("*")]
    added = [name for name in new if name not in old]
    optional = all("=" in name or name.startswith("*") for name in added)
    return new[: len(positional)] == positional and set(old) <= set(new) and optional


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        ("a b=1 * c=2", True),
        ("a b=1 d=0 * e=0 c=2", True),
        ("a b=1 c=2 *", True),
        ("a d=0 b=1 * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=2 * c=2", False),
        ("a b=1 *", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_the_rule_for_parameters(new, accepted):
    assert accepts_every_call(new.split(), ["a", "b=1", "*", "c=2"]) is accepted


@pytest.mark.parametrize("kind", ["names", "operators"])
def test_python_interface(kind):
    now = getattr(interface, kind)()
    assert INTERFACE[kind].keys() - now.keys() == set()
    assert {name: now[name] for name, old in INTERFACE[kind].items() if not accepts_every_call(now[name], old)} == {}


def test_command_line_options():
    now, released = interface.options(), INTERFACE["options"]
    longer = "uqkernels ask --max-new-tokens"  # CHANGELOG.md has this change
    released = released | {longer: released[longer] | {"default": "1024"}}
    assert released.keys() - now.keys() == set()
    for name, old in released.items():
        new = now[name]
        assert [new[key] for key in ("values", "repeats", "default")] == [
            old[key] for key in ("values", "repeats", "default")
        ], name
        assert new["required"] <= old["required"], name
        assert new["choices"] is None or set(old["choices"] or [None]) <= set(new["choices"]), name
    commands = {name.rpartition(" ")[0] for name in released}
    added = [name for name in now.keys() - released.keys() if name.rpartition(" ")[0] in commands]
    assert [name for name in added if now[name]["required"]] == []


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("run questions.jsonl --out out.jsonl", [*INTERFACE["lists"]["methods"], "vauq", "entropy", "verbalized"]),
        ("bench", ["exact", "cached", "three_passes", "vl_uncertainty", "semantic_entropy", "eigenscore", "svar"]),
    ],
)
def test_method_names(stored, capsys, command, names):
    """The names are checked before the model is loaded, so reaching the error about the model means they passed."""
    arguments = [*command.split(), "--model", "photos", "--methods", *names]
    assert main(arguments) == 2 and "cannot load a model" in capsys.readouterr().err
    assert main([*arguments, "misspelt"]) == 2 and "misspelt" in capsys.readouterr().err


def test_routes(stored):
    assert set(INTERFACE["lists"]["routes"]) <= set(interface.routes("model"))
