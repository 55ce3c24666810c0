"""MIOpenDriver command lines, alone or in the log that MIOPEN_ENABLE_LOGGING_CMD=1 writes."""

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import zip_longest

from msgspec.structs import replace

from tuner.graphs.arguments import choice, suggestion
from tuner.graphs.dtypes import OPERAND_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.operations import same_padding
from tuner.graphs.problem import Conv, Problem
from tuner.graphs.readers import shapes
from tuner.graphs.readers.line import content_lines
from tuner.graphs.readers.quantised import built_as, forward_only, in_dtypes
from tuner.graphs.readers.reading import BAD_DTYPE, NOT_READ, Reading, Unsupported
from tuner.graphs.readers.spellings import listed_dtype, whole_number
from tuner.graphs.tensor import Shape
from tuner.graphs.workload import DIRECTIONS, Item, in_direction

SIGNATURE = re.compile(
    r"""MIOpenDriver(\.exe)?["']?[ \t]+\w+[ \t]+-|^[ \t"']{0,80}conv\w{0,8}[ \t]+-""", re.MULTILINE
)

_DRIVER = re.compile(r"""MIOpenDriver(?:\.exe)?["']?\s+(?=\w)""")
_SHELL_TAIL = re.compile(r"[|;&]|\s(?:#|[12]?>)")
_CONV_VERB = re.compile(r"conv(b?fp\d+|int\d+\w*)?")
_DTYPES = {row.miopen_verb: name for name, row in OPERAND_DTYPES.items() if row.miopen_verb}
_DTYPES |= {f"conv{word}": listed_dtype(word) for word in ("fp8", "bfp8")}
_SIZES = ("batchsize", "in_channels", "out_channels", "in_d", "in_h", "in_w")
_LAYOUTS = ("in_layout", "fil_layout", "out_layout")
# Each long flag with its short form and its default. Those of an axis go in the order d, h, w.
_FLAGS = {
    "batchsize": ("n", "100"),
    "in_channels": ("c", "3"),
    "out_channels": ("k", "32"),
    "group_count": ("g", "1"),
    "spatial_dim": ("_", "2"),
    "mode": ("m", "conv"),
    "pad_mode": ("z", "default"),
    "forw": ("F", "0"),
    "bias": ("b", "0"),
    **{name: (short, "") for name, short in zip(_LAYOUTS, "IfO", strict=True)},
    **{
        f"{name}_{axis}": (short, default)
        for name, shorts, default in (
            ("in", "!HW", "32"),
            ("fil", "@yx", "3"),
            ("pad", "$pq", "0"),
            ("conv_stride", "#uv", "1"),
            ("dilation", "^lj", "1"),
            ("trans_output_pad", "%YX", "0"),
        )
        for axis, short in zip("dhw", shorts, strict=True)
    },
}
# Any other value makes a problem that cuDNN does not have.
_FIXED = {
    "tensor_vect": ("Z", "0"),
    "vector_length": ("L", "1"),
    "in_cast_type": ("U", "-1"),
    "out_cast_type": ("T", "-1"),
    "wei_cast_type": ("R", "-1"),
    "pad_val": ("r", "0"),
}
_DEFAULTS = {name: default for name, (_, default) in (_FLAGS | _FIXED).items()}
_NAMES = {flag: name for name, (short, _) in (_FLAGS | _FIXED).items() for flag in (f"-{short}", f"--{name}")}
_RUN_CONTROLS = {f"-{short}" for short in "tiVsSwPoGC"} | {"--time", "--iter", "--verify", "--search"}
_RUN_CONTROLS |= {
    "--solution",
    "--wall",
    "--printconv",
    "--dump_output",
    "--gpualloc",
    "--verification_cache",
}


def read_miopen(text: str, reading: Reading) -> None:
    searches = []
    # A command that is continued keeps the number of its first line.
    joined = re.sub(r"^(?:[^\n]*\\\n)++[^\n]*", _as_one_line, text, flags=re.M) if "\\\n" in text else text
    for number, line in content_lines(joined):
        for command, has_driver in _commands(line):
            verb, *flags = command.split(None, 1) or [""]
            is_command = has_driver or (bool(flags) and flags[0].startswith("-"))
            if not is_command or not _CONV_VERB.fullmatch(verb):
                reading.skip(number, "no convolution command", verb if is_command else "")
            elif "LogCmdFind" in line:
                searches.append((number, command))
            else:
                reading.take(number, _items, command, "LogCmd" in line, number, reading)
    for number, command in searches:
        reading.take(number, _searched_only, command, number, reading)


def _commands(line: str) -> list[tuple[str, bool]]:
    """Each command from its verb on, and whether the driver is named. A script may join several with &&."""
    start, *rests = _DRIVER.split(line)
    commands = []
    for rest in rests or [start]:
        commands.append((_SHELL_TAIL.split(rest, 1)[0].strip("\"', \t"), bool(rests)))
        if " #" in rest.replace("\t", " "):
            break
    return commands


def _as_one_line(continued: re.Match[str]) -> str:
    return continued[0].replace("\\\n", " ") + "\n" * continued[0].count("\n")


def _searched_only(command: str, number: int, reading: Reading) -> list[Item]:
    """A search for a kernel is no call, so it counts only where the log has no call of that problem."""
    items = [item for item in _items(command, True, number, reading) if item.problem not in reading]
    if not items:
        reading.skip(number, "a search for a problem that is already counted")
    return items


def _items(command: str, is_logged: bool, number: int, reading: Reading) -> list[Item]:
    forward, mask, remarks = _parsed(command, is_logged)
    for remark in remarks:
        reading.remark(remark)
    layer = Item(f"{reading.name}:{number}", forward)
    stated = [direction for bit, direction in enumerate(DIRECTIONS) if mask >> bit & 1]
    return [
        item
        for direction in forward_only(forward.dtype, stated, reading)
        for item in in_direction(layer, direction)
    ]


@lru_cache(maxsize=4096)
def _parsed(command: str, is_logged: bool) -> tuple[Problem, int, list[str]]:
    """The forward problem, the mask of its directions, and how anything doubtful was taken."""
    verb, *words = command.split()
    if verb not in _DTYPES:
        raise Unsupported(f"{verb} is not supported", BAD_DTYPE, verb)
    dtype, given = _DTYPES[verb], _flags(words, verb)
    sizes = {name: given.pop(name, _DEFAULTS[name]) for name in _SIZES}
    build, mask, remarks = _form(built_as(dtype), tuple(given.items()), is_logged)
    layer = build(sizes)
    if layer.dtype != dtype:  # the driver gives int8's sums themselves, and FP8 in FP8
        layer = in_dtypes(layer, (dtype,), dtype if OPERAND_DTYPES[dtype].is_float8 else None)
    return layer, mask, remarks


@lru_cache(maxsize=4096)
def _form(
    dtype: str, given: tuple[tuple[str, str], ...], is_logged: bool
) -> tuple[Callable[[dict[str, str]], Problem], int, list[str]]:
    """Read all flags but the sizes, once for all the commands that differ in those alone."""
    flags = _DEFAULTS | dict(given)
    remarks: list[str] = []

    def number(name: str, least: int = 1) -> int:
        return whole_number(f"--{name}", flags[name], least)

    def each_axis(name: str, least: int = 1) -> Shape:
        return tuple([number(f"{name}_{axis}", least) for axis in axes])

    if number("spatial_dim") not in (2, 3) or number("forw", 0) > 7:
        raise InputError("--spatial_dim must be 2 or 3, and --forw a sum of 1, 2 and 4, or 0 for all")
    axes = "dhw"[-number("spatial_dim") :]
    taps, stride, dilation = map(each_axis, ("fil", "conv_stride", "dilation"))
    transposed = choice("--mode", flags["mode"], ("conv", "trans")) == "trans"
    pad_mode = choice("--pad_mode", flags["pad_mode"], ("default", "same", "valid"))
    if pad_mode != "default" and (transposed or max(dilation) > 1):
        raise InputError(f"--pad_mode {pad_mode} is unclear if transposed or dilated; give the padding")
    padding = each_axis("pad", 0) if pad_mode == "default" else (0,) * len(axes)
    stated = Conv(padding, padding, stride, dilation, number("group_count"))
    if is_per_group := transposed and is_logged:
        remarks.append("a logged transposed convolution has no output padding, and its -k is taken per group")
    extra = each_axis("trans_output_pad", 0) if transposed else None
    layouts, has_bias = _layouts(flags, remarks), number("bias", 0)
    names = ("out_channels", "batchsize", "in_channels", *(f"in_{axis}" for axis in axes))

    def build(sizes: dict[str, str]) -> Problem:
        out_channels, *x_shape = [whole_number(f"--{name}", sizes[name], 1) for name in names]
        conv = stated
        if pad_mode == "same":
            half = tuple(total // 2 for total in map(same_padding, x_shape[2:], taps, stride, dilation))
            conv = replace(stated, pre_padding=half, post_padding=half)
        if is_per_group:
            out_channels *= conv.groups
        problem = shapes.convolution(tuple(x_shape), out_channels, taps, conv, dtype, layouts, extra)
        return shapes.with_bias(problem) if has_bias else problem

    return build, number("forw", 0) or 7, remarks


def _flags(words: list[str], verb: str) -> dict[str, str]:
    given: dict[str, str] = {}
    for flag, value in zip_longest(words[::2], words[1::2]):
        name = _NAMES.get(flag)
        if name is None and flag not in _RUN_CONTROLS:
            way_out = suggestion(flag[:40], [f"--{name}" for name in _FLAGS])
            raise InputError(f"unknown flag {flag[:40]!r}; {way_out}")
        if value is None:
            raise InputError(f"{flag} has no value; the line may have been cut short")
        if name in _FIXED and value != _DEFAULTS[name]:
            message = f"{flag} {value[:40]} (--{name}) has no counterpart in cuDNN; take the line out"
            is_usual = OPERAND_DTYPES[_DTYPES[verb]].is_8_bit
            raise Unsupported(message, NOT_READ, f"{verb} with --{name}") if is_usual else InputError(message)
        if name and given.setdefault(name, value) != value:
            raise InputError(f"--{name} is given as both {given[name][:40]} and {value[:40]}; keep one")
    return given


def _layouts(flags: dict[str, str], remarks: list[str]) -> shapes.Layouts:
    known = ("nchw", "nhwc", "ncdhw", "ndhwc")
    x, w, y = (choice(f"--{name}", flags[name][:40], known) if flags[name] else "" for name in _LAYOUTS)
    if y.endswith("c") and not x and not w:
        # MIOpen's own lists of models name the layout of a whole problem in this way.
        remarks.append("where a line gives --out_layout alone, the input and the filter take that layout too")
        return y, y, y
    return x or "nchw", w or "nchw", y or "nchw"
