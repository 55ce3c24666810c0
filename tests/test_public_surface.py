"""The public names, signatures and flags, against a snapshot. After a change that is meant:

python -m tests.test_public_surface
"""

import inspect
import re
from enum import Enum
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
from msgspec import Struct
from typer.main import get_command

from tuner.cli.app import app

SNAPSHOTS = Path(__file__).parent / "surface"
OURS = ("tuner", "graphs", "knob_spaces")
SPECIAL = ("__call__", "__enter__", "__exit__", "__iter__", "__len__", "__getitem__", "__contains__")


def signature(function):
    """Without annotations, which each Python prints in its own way."""
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return re.sub(r" at 0x[0-9a-f]+", "", str(inspect.Signature(bare)))


def class_lines(name, kind):
    yield f"class {name}({', '.join(base.__name__ for base in kind.__bases__)})"
    if issubclass(kind, Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
        return
    ours = [base for base in reversed(kind.__mro__) if base.__module__.split(".")[0] in OURS]
    members = {key: value for base in ours for key, value in vars(base).items()}
    if issubclass(kind, Struct):
        yield f"{name}({', '.join(kind.__struct_fields__)})"
    elif "__init__" in members and not getattr(kind, "_is_protocol", False):
        yield f"{name}{signature(kind)}"
        assigned = re.findall(r"self\.([a-z]\w*)(?:: [^=\n]+)? = ", inspect.getsource(members["__init__"]))
        members = dict.fromkeys(assigned) | members
    for key, value in sorted(members.items()):
        if not key.startswith("_") or key in SPECIAL:
            is_method = inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)
            yield f"{name}.{key}{signature(getattr(kind, key)) if is_method else ''}"


def module_lines(module_name):
    module = import_module(module_name)
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.isclass(value):
            yield from class_lines(name, value)
        else:
            yield name + (signature(value) if callable(value) else "")


def command_lines(command, path):
    yield path
    for each in sorted(command.params, key=lambda each: each.opts):
        if each.param_type_name == "argument":
            shape = f"{each.name.upper()}{'...' * (each.nargs == -1)}"
        else:
            shape = (
                "/".join(each.opts + each.secondary_opts)
                + " VALUE" * (not each.is_flag)
                + "..." * each.multiple
            )
        yield f"{path} {shape} " + ("required" if each.required else f"= {each.default}")
    for name, below in sorted(getattr(command, "commands", {}).items()):
        yield from command_lines(below, f"{path} {name}")


def surface(part):
    return list(command_lines(get_command(app), "cudnn-tuner") if part == "cli" else module_lines(part))


PARTS = ["cli", "tuner", "tuner.torch"]


@pytest.mark.parametrize("part", PARTS)
def test_the_public_surface_is_as_it_was(part):
    if part == "tuner.torch":
        pytest.importorskip("torch")
    recorded = (SNAPSHOTS / f"{part}.txt").read_text().splitlines()
    assert surface(part) == recorded, "if the change is meant, run: python -m tests.test_public_surface"


if __name__ == "__main__":
    SNAPSHOTS.mkdir(exist_ok=True)
    for part in PARTS if find_spec("torch") else PARTS[:-1]:
        (SNAPSHOTS / f"{part}.txt").write_text("\n".join(surface(part)) + "\n")
