"""oneDNN's benchdnn files: descriptors of convolutions and matmuls, and the options that precede them."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import product
from math import prod
from pathlib import Path

from msgspec.structs import replace

from tuner.graphs.arguments import choice
from tuner.graphs.errors import InputError
from tuner.graphs.operations import with_epilogue
from tuner.graphs.precisions import scale_kinds
from tuner.graphs.problem import Problem
from tuner.graphs.readers import shapes
from tuner.graphs.readers.descriptors import conv_descriptor, matmul_descriptor
from tuner.graphs.readers.files import decoded, read_bytes
from tuner.graphs.readers.line import MAX_LINE_LENGTH, content_lines
from tuner.graphs.readers.quantised import (
    SUMS_REMARK,
    built_as,
    check_operands,
    forward_only,
    in_dtypes,
    takes_float_sums,
)
from tuner.graphs.readers.reading import (
    BAD_DTYPE,
    MAX_NESTING,
    MAX_TEXT_BYTES,
    NO_PRODUCT,
    NOT_READ,
    Reading,
    Unsupported,
)
from tuner.graphs.readers.spellings import listed_dtype, whole_number
from tuner.graphs.workload import Item, in_direction

SIGNATURE = re.compile(
    r"^(?![ \t]*+#)(?:[^\n]*?[ \t])??"
    r"(?:(?:(?:g|mb|[io]c|[iokspd][dhw])[0-9]++_?){3}|[0-9]++(?:x[0-9]++)++:[0-9]|--batch=)",
    re.MULTILINE,
)
MAX_INCLUDES = 1000
MAX_COMBINATIONS = 256

# The direction, and whether there is a bias.
_DIRECTIONS = {
    "fwd_b": ("fprop", True),
    **dict.fromkeys(("fwd_d", "fwd_i"), ("fprop", False)),
    "bwd_d": ("dgrad", False),
    **dict.fromkeys(("bwd_w", "bwd_wb"), ("wgrad", False)),
}
_TAGS = {
    **dict.fromkeys(("abx", "abc", "abcd", "abcde", "ncw", "nchw", "ncdhw", "oiw", "oihw", "oidhw"), "nchw"),
    **dict.fromkeys(("axb", "acb", "acdb", "acdeb", "nwc", "nhwc", "ndhwc", "owi", "ohwi", "odhwi"), "nhwc"),
}
_ACTIVATIONS = {"relu": "relu", "tanh": "tanh", "logistic": "sigmoid", "swish:1": "silu"}
_ACTIVATIONS |= {"gelu_erf": "gelu", "gelu_tanh": "gelu_tanh", "clip:0:6": "relu6", "clip_v2:0:6": "relu6"}
_OPTIONS = ("dt", "dir", "mb", "stag", "wtag", "dtag", "strides", "bia-dt", "attr-post-ops", "attr-scales")
_SCALES = {"common": "tensor", "per_oc": "channel"}
_OTHER_SPELLINGS = {"cfg": "dt", "bia_dt": "bia-dt"}
_DRIVERS = {"conv", "matmul", "deconv", "ip", "pool", "bnorm", "lnorm", "gnorm", "lrn", "softmax", "eltwise"}
_DRIVERS |= {"binary", "sum", "concat", "reorder", "rnn", "prelu", "reduction", "resampling", "shuffle"}
_REPEATED = re.compile(r"\*([0-9]+)$")
_COMMENT = re.compile(r"\s#")
_JOINED_DTYPES = re.compile(r"b?f16|f32|[su]8|s32")


def read_benchdnn(text: str, reading: Reading, folder: Path) -> None:
    """`folder` is where the files that `--batch=FILE` names are looked for."""
    _Script(reading).run(text, reading.name, folder, depth=0)


class _Script:
    """An option holds until it is set again or reset, also across the files that are included."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._driver = reading, "conv"
        self._options: dict[str, list[str]] = {}
        self._includes = self._included_bytes = 0

    def run(self, text: str, name: str, folder: Path, depth: int) -> None:
        for number, token in _tokens(text):
            if token.startswith("--batch="):
                self._reading.take(number, self._include, folder / token.partition("=")[2], depth + 1)
            elif token.startswith("-"):
                self._reading.take(number, self._set, *token.lstrip("-").partition("="))
            elif token.endswith(("benchdnn", "benchdnn.exe")):
                self._options = {}
            elif self._driver not in ("conv", "deconv", "matmul"):
                self._reading.skip(number, NOT_READ if self._driver == "ip" else NO_PRODUCT, self._driver)
            else:
                for values in product(*self._options.values()):
                    options = dict(zip(self._options, values, strict=True))
                    self._reading.take(number, self._items, token, options, f"{name}:{number}")

    def _include(self, path: Path, depth: int) -> list[Item]:
        self._includes += 1
        if depth > MAX_NESTING or self._includes > MAX_INCLUDES:
            raise InputError(
                f"--batch may nest {MAX_NESTING} deep and name {MAX_INCLUDES:,} files; is there a cycle?"
            )
        outer, self._reading.included = self._reading.included, path.name[:80]
        try:
            data = read_bytes(path, "benchdnn")
            self._included_bytes += len(data)
            if self._included_bytes > MAX_TEXT_BYTES:
                raise InputError(f"the included files may have at most {MAX_TEXT_BYTES >> 20} MiB together")
            self.run(decoded(data), path.stem, path.parent, depth)
        except InputError as error:
            raise InputError(f"{path.name[:80]}: {error}") from None
        finally:
            self._reading.included = outer
        return []

    def _set(self, option: str, equals: str, value: str) -> list[Item]:
        option = _OTHER_SPELLINGS.get(option, option)
        if option == "reset":
            self._options = {}
        elif option in _OPTIONS:
            self._options[option] = value.split(",")
            if prod(map(len, self._options.values())) > MAX_COMBINATIONS:
                raise InputError(f"the options' lists may make at most {MAX_COMBINATIONS} combinations")
        elif option in _DRIVERS and not equals:
            self._driver, self._options = option, {}
        elif close := get_close_matches(option[:40], _OPTIONS, n=1, cutoff=0.75):
            raise InputError(f"unknown option --{option[:40]}; did you mean --{close[0]}?")
        else:
            self._reading.remark(f"ignored the option --{option[:40]}")
        return []

    def _items(self, token: str, options: dict[str, str], place: str) -> list[Item]:
        defaults = self._reading.defaults
        sizes, _, name = token.replace('"', "").partition("n")
        if repeated := _REPEATED.search(name):
            name = name[: repeated.start()]
        direction, has_bias = defaults.direction, False
        operands, out_dtype = self._dtypes(options["dt"]) if options.get("dt") else ((defaults.dtype,), None)
        dtype = built_as(operands[0])
        if ":" in sizes:
            if _is_transposed(options.get("dtag", "")):
                raise Unsupported("the result is transposed", NOT_READ, "transposed result")
            transposed = _is_transposed(options.get("stag", "")), _is_transposed(options.get("wtag", ""))
            problem = matmul_descriptor(sizes, dtype, transposed)
        else:
            batch = whole_number("--mb", options.get("mb") or "0", 0)
            layouts, is_deconv = self._layouts(options), self._driver == "deconv"
            problem = conv_descriptor(sizes, batch, defaults.batch or 2, dtype, layouts, is_deconv)
            if options.get("dir"):
                direction, has_bias = _DIRECTIONS[choice("--dir", options["dir"][:40], _DIRECTIONS)]
        if options.get("strides", "").strip(":"):
            problem = _with_strides(problem, options["strides"])
        if not problem.conv:
            problem = shapes.without_unit_batch(problem)
        if has_bias or (options.get("bia-dt") or "undef") != "undef":
            problem = shapes.with_bias(problem)
        problem = self._with_post_ops(problem, options.get("attr-post-ops", ""))
        if operands[0] == dtype and options.get("attr-scales"):
            self._reading.remark("ignored the option --attr-scales")
        if operands[0] != dtype:
            [direction] = forward_only(operands[0], [direction], self._reading)
            problem = self._in_8_bits(problem, operands, out_dtype, options.get("attr-scales", ""))
        elif out_dtype not in (None, dtype):
            # In a gradient the destination is an operand.
            if direction != "fprop":
                raise Unsupported("the operands' dtypes differ", BAD_DTYPE, options["dt"])
            problem = in_dtypes(problem, operands, out_dtype)
        count = whole_number("the count after *", repeated[1], 1) if repeated else 1
        return in_direction(Item(name or place, problem, count), direction)

    def _dtypes(self, text: str) -> tuple[tuple[str, ...], str]:
        """Of the operands and the result, from one or source:weights:destination, once with no colons."""
        words = text.split(":") if ":" in text else _JOINED_DTYPES.findall(text)
        words = words if "".join(words) == text.replace(":", "") else [text]
        if "u8" in words:
            self._reading.remark("u8 is read as int8")
            words = ["s8" if word == "u8" else word for word in words]
        check_operands(operands := tuple(map(listed_dtype, words[:2])))
        return operands, listed_dtype(words[-1], of_result=True)

    def _in_8_bits(
        self, layer: Problem, operands: tuple[str, ...], out_dtype: str | None, text: str
    ) -> Problem:
        """`text` is such as src:common:0.5+wei:per_oc+dst:common."""
        defaults, stated = self._reading.defaults, dict[str, tuple[str, ...]]()
        for argument, _, rest in (part.partition(":") for part in text.split("+") if part):
            if (policy := rest.partition(":")[0]) not in _SCALES or argument not in ("src", "wei", "dst"):
                raise Unsupported("its scales are not supported", NOT_READ, f"scales {argument}:{policy}")
            stated[argument] = (_SCALES[policy],)
        scales = (
            stated.get("src", ()) + stated.get("wei", ())
            if stated
            else scale_kinds("scale", defaults.scale or "")
        )
        out_dtype, out_scales = out_dtype or defaults.out_dtype, stated.get("dst", ())
        if out_dtype and takes_float_sums(layer, out_dtype, scales + out_scales):
            self._reading.remark(SUMS_REMARK)
            out_dtype = None
        return in_dtypes(layer, operands, out_dtype, scales, out_scales)

    def _layouts(self, options: dict[str, str]) -> shapes.Layouts:
        """A tensor whose tag is left to the library follows the first that has one."""
        if options.keys().isdisjoint(("stag", "wtag", "dtag")):
            return (self._reading.defaults.layout,) * 3
        tags = [options.get(option) or "any" for option in ("stag", "wtag", "dtag")]
        for tag in tags:
            if tag != "any" and tag not in _TAGS:
                self._reading.remark(f"cuDNN has no layout {tag[:40]}, so it is taken as any")
        usual = next((_TAGS[tag] for tag in tags if tag in _TAGS), self._reading.defaults.layout)
        x, w, y = (_TAGS.get(tag, usual) for tag in tags)
        return x, w, y

    def _with_post_ops(self, problem: Problem, text: str) -> Problem:
        words = [word.removeprefix("eltwise_") for word in text.split("+") if word]
        if len(words) > MAX_NESTING or not all(word == "sum" or word in _ACTIVATIONS for word in words):
            self._reading.remark(f"ignored the post-ops {text[:60]}")
            return problem
        for word in words:
            if word == "sum":
                problem = with_epilogue(problem, residual=problem.out)
            else:
                problem = with_epilogue(problem, activation=_ACTIVATIONS[word])
        return problem


def _tokens(text: str) -> Iterator[tuple[int, str]]:
    held = ""
    for number, line in content_lines(text):
        tokens = (held + _COMMENT.split(line, 1)[0]).split()
        # A backslash joins the next line's first token to the one that it ends.
        held = tokens.pop()[:-1] if tokens[-1].endswith("\\") else ""
        if len(held) > MAX_LINE_LENGTH:
            raise InputError(
                f"line {number}: a continued token may have at most {MAX_LINE_LENGTH:,} characters"
            )
        for token in tokens:
            yield number, token
    if held:
        yield number, held


def _with_strides(problem: Problem, text: str) -> Problem:
    """A tensor whose part of source:weights:destination is empty keeps its tag."""
    if text.count(":") != 2:
        raise InputError(f"--strides={text[:40]} must have three parts, as in --strides=32x1::")
    tensors = [problem.a, problem.b, problem.out]
    for place, part in enumerate(text.split(":")):
        if part:
            strides = [whole_number("a stride", word, 0) for word in part.split("x")]
            tensor = tensors[place]
            # The weights of a grouped convolution have an axis for the group, and transposed ones are [k, c].
            if problem.conv and place == 1 and (problem.conv.groups > 1 or problem.op != "conv_fprop"):
                raise Unsupported("these strides are not supported", NOT_READ, "strided weights")
            tensors[place] = replace(tensor, strides=tuple(strides))
    return replace(problem, a=tensors[0], b=tensors[1], out=tensors[2])


def _is_transposed(tag: str) -> bool:
    """Whether a matmul's tag, such as ba or acb, has the last two axes changed round."""
    plain = "abcdefgh"[: len(tag)]
    if tag in ("any", "abx", plain):
        return False
    if tag != plain[:-2] + plain[:-3:-1]:
        raise Unsupported("the tag is not supported", NOT_READ, f"tag {tag}")
    return True
