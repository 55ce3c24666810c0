"""A graph as the scheduler rewrites it: numbered values, of which equal ones are shared."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod
from typing import Literal, cast

import numpy as np
from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.dtypes import numpy_dtype
from tuner.graphs.model.views import pieces, reshaped_operand
from tuner.graphs.nodes import Operation
from tuner.graphs.nodes.base import broadcast_shape
from tuner.graphs.problem import Step
from tuner.graphs.tensor import Shape, Tensor, channels_first, packed

Rearranging = nodes.Transpose | nodes.Reshape


class Given(Operation, frozen=True, tag="given"):
    """An input of the graph."""

    name: str
    tensor: Tensor
    constant: bool

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        return self.tensor


class Apply(Operation, frozen=True, tag="apply"):
    """Anything pointwise. Its operands broadcast by NumPy's rule.

    `function` is the kind of `step`, one of `FUNCTIONS`, "quantize", "dequantize" or "additive_mask".
    """

    function: str
    dtype: str
    step: Step | None = None

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        return packed(broadcast_shape(*(each.shape for each in operands)), self.dtype)


class Checked(Operation, frozen=True, tag="checked"):
    """A constant in `dtype`, which is refused when it is set if it breaks a rule that a rewrite relies on."""

    rule: Literal["fits", "scale"]
    dtype: str

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        return packed(operands[0].shape, self.dtype)


class NormScale(Operation, frozen=True, tag="norm_scale"):
    """What a batch norm multiplies by. The operands are its variance and perhaps its weight."""

    eps: float

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        return packed(operands[0].shape, "float32")


class AttentionWeights(Operation, frozen=True, tag="attention_weights"):
    """The softmax of an attention that runs unfused. The operands are its scores and perhaps a mask."""

    scale: float
    causal: bool
    dtype: str

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        return packed(operands[0].shape, self.dtype)


class Layer(Operation, frozen=True, tag="layer"):
    """A product, group norm or average with its epilogue.

    The operands are the head's, and then one for each of the steps that is "add" or "mul".
    """

    head: Operation
    steps: tuple[Step | str, ...]
    result: Tensor

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        return self.result

    @property
    def sources(self) -> tuple[int, ...]:
        return operands_of(self)[: len(self.head.operands)]

    @property
    def epilogue(self) -> list[tuple[Step | str, int]]:
        """Each step with its operand, or with -1."""
        rest = iter(operands_of(self)[len(self.head.operands) :])
        return [(step, next(rest) if isinstance(step, str) else -1) for step in self.steps]

    def changed(
        self, sources: Sequence[int] | None = None, epilogue: Sequence[tuple[Step | str, int]] | None = None
    ) -> "Layer":
        links = self.epilogue if epilogue is None else epilogue
        operands = (*(sources or self.sources), *(value for _, value in links if value >= 0))
        return replace(self, operands=operands, steps=tuple(step for step, _ in links))


def operands_of(node: Operation) -> tuple[int, ...]:
    return cast("tuple[int, ...]", node.operands)


class Flow:
    """A value is the position of its node. Of its tensor only the shape and the dtype count.

    Reshapes and transposes of a value are kept as at most a split, a transpose and a merge, so that those
    which undo each other vanish, and no axes need be adjacent in memory for the sake of a passing view.
    """

    def __init__(self) -> None:
        self.nodes: list[Operation] = []
        self.tensors: list[Tensor] = []
        self.constant: list[bool] = []  # whether the host computes it, as it depends on constants alone
        self.outputs: dict[str, int] = {}
        self._numbers: dict[Operation, int] = {}

    def add(self, node: Operation) -> int:
        value = self._numbers.setdefault(node, len(self.nodes))
        if value == len(self.nodes):
            operands = operands_of(node)
            self.nodes.append(node)
            self.tensors.append(node.infer([self.tensors[each] for each in operands]))
            self.constant.append(
                node.constant if isinstance(node, Given) else all(self.constant[each] for each in operands)
            )
        return value

    def shape(self, value: int) -> Shape:
        return self.tensors[value].shape

    def dtype(self, value: int) -> str:
        return self.tensors[value].dtype

    def operands(self, value: int) -> tuple[int, ...]:
        return operands_of(self.nodes[value])

    def function(self, value: int) -> str | None:
        node = self.nodes[value]
        return node.function if isinstance(node, Apply) else None

    def number(self, value: int) -> float | None:
        """Its one element, if that is known now."""
        node = self.nodes[value]
        if not isinstance(node, nodes.Literal) or prod(node.shape) > 1:
            return None
        return (node.array if node.array.dtype.kind in "biu" else node.array.astype(float)).item()

    def is_positive(self, value: int) -> bool:
        """Whether it is one constant number that is sure to be above 0."""
        node = self.nodes[value]
        return node.rule == "scale" if isinstance(node, Checked) else (self.number(value) or 0) > 0

    def readers(self) -> dict[int, list[int]]:
        """Each value that an output depends on, in order, with what reads it. -1 stands for an output."""
        found: dict[int, list[int]] = {}
        for value in self.outputs.values():
            found.setdefault(value, []).append(-1)
        for value in reversed(range(len(self.nodes))):
            for operand in self.operands(value) if value in found else ():
                found.setdefault(operand, []).append(value)
        return dict(sorted(found.items()))

    def rebuilding(self, old: "Flow", moved: dict[int, int]) -> Iterator[tuple[int, Operation]]:
        """Each live value of `old`, constants first, with its node on this flow's values.

        The caller enters in `moved` what stands for it here.
        """
        for value in sorted(old.readers(), key=lambda each: not old.constant[each]):
            yield value, replace(old.nodes[value], operands=tuple(moved[n] for n in old.operands(value)))
        self.outputs = {name: moved[value] for name, value in old.outputs.items()}

    def literal(self, values: object, dtype: str = "float32") -> int:
        array = np.asarray(values, numpy_dtype(dtype))
        return self.add(nodes.Literal((), array.shape, dtype, array.tobytes()))

    def apply(self, function: str, *operands: int, dtype: str = "float32") -> int:
        return self.add(Apply(operands, function, dtype))

    def fitted(self, constant: int, dtype: str) -> int:
        return self.add(Checked((constant,), "fits", dtype))

    def expand(self, value: int, shape: Shape) -> int:
        value = self.unexpanded(value)
        if prod(shape) == prod(self.shape(value)):
            return self.reshape(value, shape)
        return self.add(nodes.Expand((value,), shape))

    def unexpanded(self, value: int) -> int:
        return self.operands(value)[0] if isinstance(self.nodes[value], nodes.Expand) else value

    def with_rank(self, value: int, rank: int) -> int:
        return self.reshape(value, (1,) * (rank - len(self.shape(value))) + self.shape(value))

    def along(self, vector: int, axis: int, rank: int) -> int:
        """A vector, shaped to broadcast along one of `rank` axes."""
        return self.reshape(vector, [prod(self.shape(vector)) if n == axis else 1 for n in range(rank)])

    def reshape(self, value: int, shape: Sequence[int]) -> int:
        value = self._unshaped(value)
        node = self.nodes[value]
        if isinstance(node, nodes.Literal):
            return self.add(replace(node, shape=tuple(shape)))
        return value if self.shape(value) == tuple(shape) else self.add(nodes.Reshape((value,), tuple(shape)))

    def transpose(self, value: int, axes: Shape) -> int:
        own, base = self.shape(value), self._unshaped(value)
        found, node = pieces(self.shape(base), own), self.nodes[base]
        order = channels_first(len(self.shape(base)))
        if found is None:
            base, order, found = value, channels_first(len(own)), pieces(own, own) or []
        elif isinstance(node, nodes.Transpose):
            (base,), order = operands_of(node), node.axes
        before = sorted(range(len(found)), key=lambda n: order[found[n].first])
        after = sorted(range(len(found)), key=lambda n: axes.index(found[n].second))
        if before != after:
            split = self.reshape(base, [found[n].size for n in before])
            base = self.add(nodes.Transpose((split,), tuple(map(before.index, after))))
        return self.reshape(base, [own[axis] for axis in axes])

    def rearranged(self, value: int, view: Rearranging, full: Shape) -> int | None:
        """What broadcasts to the result of a view of `full` as `value` does to `full`, if anything does."""
        if prod(self.shape(value)) == 1 < prod(full):
            return self.reshape(value, ())
        if isinstance(view, nodes.Transpose):
            return self.transpose(self.with_rank(value, len(full)), view.axes)
        shape = reshaped_operand(self.shape(value), full, view.shape)
        return None if shape is None else self.reshape(value, shape)

    def viewed(self, value: int) -> tuple[int, list[int]]:
        """The value that it rearranges, and the views from that one to itself."""
        views: list[int] = []
        # Longer runs are of reshapes that share no factors, which nothing can be moved across.
        while isinstance(self.nodes[value], Rearranging) and len(views) < 3:
            views.insert(0, value)
            (value,) = self.operands(value)
        return value, views

    def _unshaped(self, value: int) -> int:
        return self.operands(value)[0] if isinstance(self.nodes[value], nodes.Reshape) else value


class Notes(Counter[str]):
    """What the model's summary should say, with how often each is so."""

    def add(self, sentence: str) -> None:
        self[sentence] += 1

    def sentences(self) -> tuple[str, ...]:
        return tuple(f"{text}{f' ({count} times)' * (count > 1)}." for text, count in self.items())
