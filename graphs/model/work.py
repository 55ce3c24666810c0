"""What a model's tasks do, as frozen data: tuned problems, and the work that needs no tuning."""

from math import prod
from typing import Literal

from msgspec import Struct

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.pooling import MaxPooling
from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import ALIGNMENT_BYTES, Gather
from tuner.graphs.tensor import Shape, Tensor

# How a value is held while it is computed: as a float32, as an int64, or as a truth value.
Holds = Literal["bool", "int", "float"]

REDUCTIONS = ("sum", "prod", "max", "min", "argmax", "argmin")
LARGEST_HEAD = 256

_HOLDERS: dict[str, Holds] = {"bool": "bool", "integer": "int", "float": "float"}


def holder(dtype: str) -> Holds:
    return _HOLDERS[DTYPES[dtype].kind]


def mask_dtype(given: str, q: str) -> str:
    """Of an attention's additive mask. One of another float dtype might not fit into q's."""
    return q if given == q or holder(given) != "float" else "float32"


class Op(Struct, frozen=True, array_like=True):
    """One scalar operation. Its `arguments` are the positions of earlier ones.

    | kind     | detail                | result                                                  |
    | load     | an input's number     | its element at this index; axes of size 1 broadcast     |
    | gather   | an input's number     | its element at the arguments, or 0 outside of it        |
    | index    | an axis               | this index along it                                     |
    | constant | the number's `repr`   | which tells -0.0 from 0.0, and compares NaN as equal    |
    | cast     | a dtype               | the argument as that dtype would store it               |

    Any other kind is a function of its arguments, one of `REDUCTIONS`, or "cumsum".
    """

    kind: str
    holds: Holds
    arguments: tuple[int, ...] = ()
    detail: int | str = 0


class Operand(Struct, frozen=True, array_like=True):
    tensor: Tensor
    alignment_bytes: int = ALIGNMENT_BYTES  # of its pointer


class Fused(Struct, frozen=True, tag="fused"):
    """Scalar operations, evaluated at every index of `shape`. Its pointers are the inputs, then the outputs.

    A reduction runs over `axes`, and every index of a row sees its result. `results` has the operation that
    each output stores. An output has `shape`, or else size 1 on `axes` and a value that the whole row shares.
    """

    shape: Shape
    axes: Shape
    inputs: tuple[Operand, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Operand, ...]
    results: tuple[int, ...]

    @property
    def row_length(self) -> int:
        return prod(self.shape[axis] for axis in self.axes)


class Attention(Struct, frozen=True, tag="attention"):
    """softmax(scale * q k^T + mask) v in cuDNN's fused engine, on [batch, heads, tokens, head size].

    Several heads of q may share one of k and v. A row with every key masked gives zeros.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    scale: float
    mask: Tensor | None = None  # as `FusedBuilder.additive_mask` gives it, in q's dtype or in float32
    causal: bool = False  # a query sees the keys up to its own index

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """In the order of its pointers."""
        return (self.q, self.k, self.v, *filter(None, [self.mask]), self.out)

    def objection(self) -> str | None:
        """Why the fused engine runs this on no card, if that is so."""
        if self.q.item_bytes != 2 or any(each.dtype != self.q.dtype for each in (self.k, self.v, self.out)):
            return "the fused engine takes only float16 and bfloat16"
        for size in (self.q.shape[-1], self.v.shape[-1]):
            if size > LARGEST_HEAD or size % 8:
                return f"the head size {size} is not a multiple of 8 up to {LARGEST_HEAD}"
        if not all(map(attention_takes, (self.q, self.k, self.v, self.out))):
            return "a head's rows are not contiguous and aligned"
        if self.mask and (self.mask.shape[-1] != self.k.shape[2] or self.mask.strides[-1] != 1):
            return "the mask's rows are not contiguous"
        if not self.scale > 0:
            return f"the scale {self.scale} is not positive"
        return None


def attention_takes(tensor: Tensor) -> bool:
    """Whether the fused engine can address this as q, k, v or the result."""
    outer = [stride for size, stride in zip(tensor.shape[:-1], tensor.strides, strict=False) if size > 1]
    return tensor.strides[-1] == 1 and all(s and s * tensor.item_bytes % ALIGNMENT_BYTES == 0 for s in outer)


Kernel = Gather | MaxPooling | Fused
Work = AnyProblem | Kernel | Attention


def written(work: Work) -> tuple[Tensor, ...]:
    """The tensors at its last pointers, which are all that it writes."""
    if isinstance(work, Fused):
        return tuple(output.tensor for output in work.outputs)
    if isinstance(work, Gather | MaxPooling):
        return (work.target,)
    return (work.out,) if isinstance(work, Attention) else tuple(work.outputs)
