"""The names of the fields, and the ways in which people write them and their values."""

import re
from collections.abc import Collection
from decimal import Decimal
from difflib import SequenceMatcher
from functools import lru_cache

from tuner.graphs.arguments import dtype_name, integer, suggestion
from tuner.graphs.dtypes import OPERAND_DTYPES, RESULT_DTYPES, dtype_choices
from tuner.graphs.errors import InputError
from tuner.graphs.readers.reading import BAD_DTYPE, NO_PRODUCT, Unsupported

# Each spatial axis, and the field for the filter's size along it.
TAPS = {"d": "t", "h": "r", "w": "s"}
PER_AXIS = ("pad", "stride", "dilation", "output_padding")
SCALE_FIELDS = ("scale", "out_scale")
_COMMON = (
    "op",
    "name",
    "count",
    "dtype",
    "out_dtype",
    "direction",
    "bias",
    "residual",
    "activation",
    "slope",
    *SCALE_FIELDS,
)
CONV_FIELDS = ("n", "c", *TAPS, "k", *TAPS.values(), "kernel", *PER_AXIS, "groups", "transposed", "layout")
CONV_FIELDS += (*(f"{name}_{axis}" for name in (*PER_AXIS, "out") for axis in TAPS), "batch", *_COMMON)
MATMUL_FIELDS = ["m", "n", "k", "batch", "batch_a", "batch_b", "trans_a", "trans_b", "lda", "ldb", "ldc"]
MATMUL_FIELDS += ("layout", *_COMMON)
FIELDS = tuple(dict.fromkeys([*CONV_FIELDS, *MATMUL_FIELDS]))

# Case, spaces and punctuation do not count, so these are written without them.
_OTHER_NAMES = {
    "op": "operation operator optype",
    "name": "layer layername label problemname",
    "count": "counts repeat repeats repetitions occurrences calls numcalls",
    "dtype": "datatype precision dt elementtype indtype inputdtype dtypein",
    "out_dtype": "outputdtype resultdtype dtypeout odtype cdtype outtype outputtype outdatatype dstdt",
    "direction": "dir",
    "bias": "hasbias usebias",
    "activation": "act nonlinearity",
    "slope": "negativeslope",
    "scale": "scales scaling",
    "out_scale": "outputscale",
    "batch": "batchsize batchcount batches bs mb minibatch",
    "c": "inchannels inchannel inputchannels channelsin channels cin inc ic inch",
    "k": "outchannels outchannel outputchannels channelsout filters numfilter numfilters cout outc oc outch",
    "kernel": "kernelsize kernelshape filter filtersize ksize",
    "pad": "padding",
    "stride": "strides",
    "dilation": "dilations dil",
    "output_padding": "outputpad outpad",
    "groups": "g group groupcount numgroups ngroups grp",
    "transposed": "istransposed",
    "layout": "memoryformat dataformat datalayout",
    "trans_a": "transposea atransposed atranspose atrans at ta opa",
    "trans_b": "transposeb btransposed btranspose btrans bt tb opb",
    "stride_h": "u",
    "stride_w": "v",
}
_AXIS_NAMES = {
    "{axis}": "{} in{} input{} image{} ifmap{} ifm{} {}in",
    "{taps}": "k{} f{} kernel{} filter{} fil{} kernelsize{}",
    "pad_{axis}": "p{} pad{} padding{} {}pad",
    "stride_{axis}": "s{} str{} stride{} convstride{} {}stride",
    "dilation_{axis}": "d{} dil{} dilation{} {}dilation",
    "out_{axis}": "o{} out{} output{} ofmap{} ofm{} {}out",
}


def squeezed(word: str) -> str:
    return re.sub(r"[\W_]+", "", word.lower())


def _field_of_spelling() -> dict[str, str]:
    fields = {"ih": "h", "iw": "w"}
    for axis, long in (("d", "depth"), ("h", "height"), ("w", "width")):
        for field, patterns in _AXIS_NAMES.items():
            words = f"{patterns.replace('{}', axis)} {patterns.replace('{}', long)}".split()
            fields |= dict.fromkeys(words, field.format(axis=axis, taps=TAPS[axis]))
    fields |= {word: field for field, words in _OTHER_NAMES.items() for word in words.split()}
    return fields | {squeezed(field): field for field in FIELDS}


_SPELLINGS = _field_of_spelling()
# A heading that holds one of these is about the problem, even if it is like no field's name.
_STEMS = {"pad": "pad", "strid": "stride", "dilat": "dilation", "group": "groups", "transpos": "transposed"}
_STEMS |= {"layout": "layout", "dtype": "dtype", "batch": "batch", "bias": "bias"}
_STEMS |= {"depthwise": "groups", "relu": "activation", "epilog": "activation", "deconv": "transposed"}
_STEMS |= {"channelslast": "layout", "channelsfirst": "layout", "backward": "direction"}
_MEASUREMENT = re.compile(r"time|latency|flop|speed|throughput|bytes|norm")
# Such as kernelId or group_index, which tell rows apart.
_IDENTIFIER = re.compile(r"(?:[\W_]|(?<=[a-z])(?=[A-Z]))(?i:id|idx|index)$")


@lru_cache(maxsize=1024)
def field_name(word: str) -> str | None:
    """A remark in brackets, as in "C (channels)", does not count unless the name needs it."""
    return _SPELLINGS.get(squeezed(word)) or _SPELLINGS.get(squeezed(word.partition("(")[0]))


@lru_cache(maxsize=256)
def field_names(words: tuple[str, ...]) -> list[str]:
    """The fields that these keys name. An unknown one may matter, so it is an error."""
    names: list[str] = []
    for word in words:
        name = field_name(word)
        if name is None:
            raise InputError(f"unknown key {word.strip()[:40]!r}; {suggestion(word[:40], FIELDS)}")
        if name in names:
            raise InputError(f"the key {name!r} is given twice; keep one")
        names.append(name)
    return names


def meant_field(heading: str) -> str | None:
    """The field that an unknown heading may have been meant for, where that would change the problem."""
    if _IDENTIFIER.search(heading[-80:]):
        return None
    word = squeezed(heading[:80])
    known = [spelling for spelling, field in _SPELLINGS.items() if field not in ("name", *SCALE_FIELDS)]
    meant = _nearest(word, known)
    if meant or _MEASUREMENT.search(word):
        return meant and _SPELLINGS[meant]
    return next((field for stem, field in _STEMS.items() if stem in word), None)


def _nearest(word: str, known: Collection[str]) -> str | None:
    """The known word that a slip of the hand would turn into `word`."""
    ratio, best = max((SequenceMatcher(None, word, each).ratio(), each) for each in known if len(each) > 2)
    if ratio >= 0.8:
        return best
    for each in known:
        if len(each) == len(word) > 2:
            differing = sum(a != b for a, b in zip(each, word, strict=True))
            if sorted(each) == sorted(word) or (differing == 1 and len(word) > 3):
                return each
    return None


# The direction that each operation's name settles, if any.
OPS = {
    "conv": None,
    "conv_transpose": None,
    "matmul": None,
    "conv_fprop": "fprop",
    "conv_dgrad": "dgrad",
    "conv_wgrad": "wgrad",
}
_OP_WORDS = {
    **{squeezed(op): op for op in OPS},
    **dict.fromkeys(("convolution", "conv1d", "conv2d", "conv3d"), "conv"),
    **dict.fromkeys(("deconv", "convtranspose1d", "convtranspose2d", "convtranspose3d"), "conv_transpose"),
    **dict.fromkeys(("gemm", "mm", "bmm"), "matmul"),
    **{direction: op for op, direction in OPS.items() if direction},
}
_DIRECTION_WORDS = {
    **dict.fromkeys(("fprop", "fwd", "forward"), "fprop"),
    **dict.fromkeys(("dgrad", "bwdd", "bwddata", "backwarddata"), "dgrad"),
    **dict.fromkeys(("wgrad", "bwdw", "wrw", "bwdfilter", "backwardfilter", "backwardweights"), "wgrad"),
    "all": "all",
}
_OTHER_DTYPES = re.compile(
    r"(q?u?int|[isu])[0-9]+|(fp?|float)64|(mx|nv)?(b?fp?|float)[468](_?e[0-9]\w*)?|e[2-5]m[1-3]\w*"
    r"|fe[45]m[23]|b1|cb?f[0-9]+|ctf32|double|long|int|short|char|bool|c?complex.*"
)
# AMD's FP8 has other codes for its values, but gives the same problems.
_FLOAT8 = re.compile(r"(?:f|fp8|f8|float8)?_?(e4m3|e5m2)(?:fn)?(?:uz)?(?:_t)?")
_DTYPE_WORDS = {"tf32": "fp32", "signedchar": "i8", "qint8": "i8", "float8": "fp8", "bfp8": "bf8"}
_TELLING_WORDS = {
    "dtype": re.compile(r"(bf|tf|fp|b?float|u?int)(8|16|32|64)"),
    "layout": re.compile(r"ncd?hw|nd?hwc|channels(first|last)"),
    "direction": re.compile(r"[dw]grad|wrw|(bwd|backward)(d|w|data|filter|weights)?"),
    "transposed": re.compile(r"trans|deconv|convtranspose([123]d)?"),
    "groups": re.compile(r"depthwise"),
}


@lru_cache(maxsize=1024)
def op_name(text: str) -> str:
    word = squeezed(text[:80].rpartition(".")[2].rpartition("::")[2])
    if word in _OP_WORDS:
        return _OP_WORDS[word]
    near = _nearest(word, _OP_WORDS)
    message = f"op {text[:40]!r} is not known; {suggestion(_OP_WORDS[near] if near else word, OPS)}"
    if (
        near
        or not word
        or re.search("conv|gemm|matmul|linear|dense|depthwise|pointwise|fullyconn|addb?mm|^fc", word)
    ):
        raise InputError(message)
    raise Unsupported(message, NO_PRODUCT, text)


def implied_field(value: str) -> str | None:
    """The field that this word sets wherever it stands. Words such as "single" or "all" are too common."""
    word = squeezed(value[:80].rpartition(".")[2])
    return next((field for field, pattern in _TELLING_WORDS.items() if pattern.fullmatch(word)), None)


def direction_name(text: str) -> str:
    if (word := squeezed(text)) not in _DIRECTION_WORDS:
        raise InputError(f"direction {text[:40]!r} is not known; use fprop, dgrad, wgrad or all")
    return _DIRECTION_WORDS[word]


@lru_cache(maxsize=1024)
def listed_dtype(text: str, of_result: bool = False) -> str:
    """A dtype that exists but cannot be tuned is `Unsupported`; any other word may be a slip."""
    word = re.sub(r"^.*(\.|::)|^cudnn_data_|[ -]", "", text[:80].lower())
    word = found[1] if (found := _FLOAT8.fullmatch(word)) else _DTYPE_WORDS.get(word, word)
    among = RESULT_DTYPES if of_result else OPERAND_DTYPES
    try:
        return dtype_name(word, among)
    except InputError:
        if _OTHER_DTYPES.fullmatch(word) or "complex" in text:
            message = f"dtype {text[:40]!r} is not supported; use {dtype_choices(among)}"
            raise Unsupported(message, BAD_DTYPE, text) from None
        raise


@lru_cache(maxsize=1024)
def operand_dtypes(text: str) -> tuple[str, ...]:
    """One dtype, or those of the two operands as in "e5m2:e4m3"."""
    return tuple(map(listed_dtype, re.split("(?<!:):(?!:)", text, maxsplit=1)))


TF32_REMARK = "tf32 is read as float32; pass --allow-tf32 to let it be computed in TF32"

_GROUPED = re.compile(r"[1-9][0-9]{0,2}([, '_\u00a0\u202f\u2019])[0-9]{3}(\1[0-9]{3}){0,8}")
_DECIMAL = re.compile(r"[+-]?[0-9]{1,30}(\.[0-9]{0,30})?([eE]\+?[0-9]{1,2})?")
# Either a thousand times as much as it seems, or a number with three decimals.
_AMBIGUOUS = re.compile(r"[1-9][0-9]{0,2}[.,]000")
_FLAGS = dict.fromkeys(("true", "yes", "t", "y"), True)
_FLAGS |= dict.fromkeys(("false", "no", "n", "f", "none"), False)


@lru_cache(maxsize=2**14)
def whole_number(name: str, text: str, least: int) -> int:
    """Also as spreadsheets and NumPy write one: 64.0, 1,024 or 6.400e+01."""
    text = text.strip()
    if len(text) < 19 and text.isascii() and text.isdigit():
        return number if (number := int(text)) >= least else integer(name, number, least)
    if not _AMBIGUOUS.fullmatch(text):
        if match := _GROUPED.fullmatch(text):
            return integer(name, int(text.replace(match[1], "")), least)
        if _DECIMAL.fullmatch(text):
            value = Decimal(text)
            # 1.23E+05 is how a spreadsheet rounds 123456, so every digit must be there.
            if value == int(value) and int(value.as_tuple().exponent) <= 0:
                return integer(name, int(value), least)
    hint = f", or one for each axis as in {name}=2x1" if name in (*PER_AXIS, "kernel") else ""
    raise InputError(f"{name} is {text[:40]!r}; write a whole number in digits alone{hint}")


def flag(name: str, text: str) -> bool:
    if match := re.fullmatch(r"([01])(\.0+([eE]\+0+)?)?", text):
        return match[1] == "1"
    if text.lower() not in _FLAGS:
        raise InputError(f"{name} must be 0 or 1 (or false or true), not {text[:40]!r}")
    return _FLAGS[text.lower()]


def entries(text: str) -> list[str]:
    """The parts of "2x1", or of "(2, 1)" as Python prints it."""
    if text[0] + text[-1] in ("()", "[]"):
        return text[1:-1].strip().removesuffix(",").split(",")
    return text.lower().replace("\u00d7", "x").split("x")
