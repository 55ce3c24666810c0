"""One problem in words: "conv n=32 c=64 h=56 w=56 k=64 r=3 s=3 pad=1"."""

import shlex

from graphs.errors import InputError
from graphs.readers.fields import field_names, items_from_fields
from graphs.workload import Defaults, Item

EXAMPLES = '"conv n=32 c=64 h=56 w=56 k=64 r=3 s=3 pad=1" or "matmul m=4096 n=4096 k=4096"'


def read_line(line: str, defaults: Defaults) -> list[Item]:
    try:
        op, *words = shlex.split(line.replace(" = ", "="))
    except ValueError:
        raise InputError("a quotation mark or backslash is left open") from None
    if "=" in op:
        raise InputError(f"a problem starts with its operation, as in {EXAMPLES}")
    pairs = [word.rstrip(",").partition("=") for word in words]
    for key, _, value in pairs:
        if not value.strip():
            raise InputError(f"{key!r} has no value; write each field as key=value")
    names = field_names(["op", *(key for key, _, _ in pairs)], "key")
    return items_from_fields(dict(zip(names, [op, *(value for _, _, value in pairs)], strict=True)), defaults)
