"""A normalisation as a problem: group, instance and training-mode batch norm, and their gradients."""

import hashlib
from math import inf, prod
from numbers import Real
from typing import Literal, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr, replace

from tuner.graphs.arguments import choice, integer
from tuner.graphs.dtypes import FLOAT_DTYPES, checked_dtype
from tuner.graphs.errors import InputError
from tuner.graphs.problem import ACTIVATIONS, Step, register_kind
from tuner.graphs.tensor import Shape, Tensor, channels_last, layout_of, packed

NormOp = Literal["norm_fprop", "norm_bprop"]
NORM_OPS: tuple[str, ...] = get_args(NormOp)
DEFAULT_EPS = 1e-5

# Which of mean, rstd and variance a forward pass writes.
Statistics = Literal[0, 2, 3]
_STATISTICS = ("mean", "rstd", "variance")

_LIKE_X = ("x", "out", "dy", "residual")
_FLOPS_PER_ELEMENT = {"norm_fprop": 6, "norm_bprop": 10}


@register_kind
class Norm(Struct, frozen=True, omit_defaults=True):
    """`y = activation((x - mean) * rstd * weight + bias + residual)`, where `x` is [N, C, ...].

    The statistics are of a group's channels over all of space: for each item, or `over_batch` for all at
    once. They are float32 [N or 1, groups]. `rstd` is `1 / sqrt(biased variance + eps)`. `variance` is the
    unbiased one, for running averages: it cannot be had back from `rstd` where it is small beside `eps`.

    | op         | inputs                                       | outputs                              |
    | norm_fprop | x, weight?, bias?, residual?                 | y, then `statistics` of the three    |
    | norm_bprop | x, dy, mean, rstd, weight?, bias?, residual? | dx, dweight?, dbias?, dresidual?     |

    `out` is y or dx. Each other gradient is like the input that it belongs to. The backward pass computes
    the activation's argument again. With no activation it has no residual, whose gradient is just dy.
    """

    op: NormOp
    x: Tensor
    out: Tensor
    groups: int
    over_batch: bool = False
    eps: float = DEFAULT_EPS
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    activation: Step | None = None
    statistics: Statistics = 0
    dy: Tensor | None = None
    constants: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.op == "norm_bprop":
            force_setattr(self, "eps", DEFAULT_EPS)  # it is already in rstd
            force_setattr(self, "statistics", 0)
            force_setattr(self, "residual", self.activation and self.residual)
        self._check()
        force_setattr(self, "eps", float(self.eps))
        force_setattr(self, "constants", tuple(sorted(set(self.constants))))
        order = self.layout
        for name in (*_LIKE_X, "weight", "bias"):
            if tensor := getattr(self, name):
                force_setattr(self, name, tensor.canonical(order if name in _LIKE_X else (0,)))

    def _check(self) -> None:
        choice("a norm's op", self.op, NORM_OPS)
        shape = self.x.shape
        _check_rank(self.x)
        if shape[1] % integer("groups", self.groups, least=1):
            raise InputError(f"groups={self.groups} must divide the {shape[1]} channels of x {shape}")
        if isinstance(self.eps, bool) or not isinstance(self.eps, Real) or not 0 <= self.eps < inf:
            raise InputError(f"eps must be a finite number of at least 0, not {self.eps!r}")
        if self.activation:
            choice("activation", self.activation.kind, ACTIVATIONS)
        if (self.dy is None) != (self.op == "norm_fprop"):
            raise InputError("norm_bprop needs dy, and norm_fprop has none")
        if self.statistics not in get_args(Statistics):
            raise InputError(f"statistics must be 0, 2 or 3, not {self.statistics!r}")
        for name in (*_LIKE_X, "weight", "bias"):
            tensor, needed = getattr(self, name), shape if name in _LIKE_X else shape[1:2]
            if tensor:
                checked_dtype(name, tensor.dtype, FLOAT_DTYPES)
            if tensor and tensor.shape != needed:
                raise InputError(f"{name} has shape {tensor.shape}, but needs {needed} to go with x {shape}")
            if tensor and tensor.overlaps:
                raise InputError(f"{name} has strides {tensor.strides}, which make its elements overlap")
        if any(not 0 <= position < len(self.inputs) for position in self.constants):
            raise InputError(f"constants {self.constants} must be positions among {len(self.inputs)} inputs")

    @property
    def named_inputs(self) -> dict[str, Tensor]:
        saved = self.dy and self._statistic
        given = {"x": self.x, "dy": self.dy, "mean": saved, "rstd": saved, **self._optional}
        return {name: tensor for name, tensor in given.items() if tensor}

    @property
    def named_outputs(self) -> dict[str, Tensor]:
        if self.op == "norm_fprop":
            return {"y": self.out, **dict.fromkeys(_STATISTICS[: self.statistics], self._statistic)}
        return {"dx": self.out, **{f"d{name}": _like(tensor) for name, tensor in self._optional.items()}}

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        return self.named_inputs | self.named_outputs

    @property
    def _optional(self) -> dict[str, Tensor]:
        return {name: tensor for name in ("weight", "bias", "residual") if (tensor := getattr(self, name))}

    @property
    def _statistic(self) -> Tensor:
        return packed((self.samples, self.groups), "float32")

    @property
    def names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return tuple(self.named_inputs), tuple(self.named_outputs)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self.named_inputs.values())

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self.named_outputs.values())

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs + self.outputs

    @property
    def epilogue(self) -> tuple[Step, ...]:
        """The steps that follow the forward normalisation."""
        return tuple(step for step in (self.residual and Step("add", self.residual), self.activation) if step)

    @property
    def dtype(self) -> str:
        return self.x.dtype

    @property
    def layout(self) -> Shape:
        """The order of axes that x follows; channels-last where it fits both."""
        return layout_of(self.x)

    @property
    def is_channels_last(self) -> bool:
        return self.layout == channels_last(self.x.rank)

    @property
    def is_packed(self) -> bool:
        """Whether no tensor has gaps, and those with the shape of x all have its layout."""
        return all(t.is_packed(self.order_of(name)) for name, t in self.named_inputs.items()) and (
            self.out.is_packed(self.layout)
        )

    def order_of(self, name: str) -> Shape:
        """The order of axes that one of `named_tensors` has where the problem `is_packed`."""
        return self.layout if name in _DATA_NAMES else tuple(range(self.named_tensors[name].rank))

    @property
    def samples(self) -> int:
        """How many sets of statistics each group has."""
        return 1 if self.over_batch else self.x.shape[0]

    @property
    def pixels(self) -> int:
        return prod(self.x.shape[2:])

    @property
    def group_elements(self) -> int:
        """How many elements one mean is taken over."""
        return self.x.elements // (self.samples * self.groups)

    @property
    def flops(self) -> int:
        return _FLOPS_PER_ELEMENT[self.op] * self.x.elements

    @property
    def traffic_bytes(self) -> int:
        """Each tensor once. Where a group outgrows the caches, its inputs must in fact be read twice."""
        return sum(tensor.size_bytes for tensor in self.tensors)

    @property
    def key(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()

    def backward(self, dy: Tensor | None = None) -> "Norm":
        """The gradients of this forward problem. dx is like x, and by default dy is like y."""
        return replace(self, op="norm_bprop", out=_like(self.x), dy=dy or _like(self.out), constants=())


_DATA_NAMES = frozenset(("x", "y", "residual", "dx", "dy", "dresidual"))


def norm_problem(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = DEFAULT_EPS,
    activation: Step | None = None,
    residual: Tensor | None = None,
    *,
    over_batch: bool = False,
    statistics: Statistics = 0,
    out: Tensor | None = None,
) -> Norm:
    """A forward problem. Unless `out` is given, y is packed, with the layout and dtype of x."""
    _check_rank(x)
    y, groups = out or packed(x.shape, x.dtype, layout_of(x)), integer("groups", groups, least=1)
    return Norm("norm_fprop", x, y, groups, over_batch, eps, weight, bias, residual, activation, statistics)


def fuse_steps(problem: Norm, steps: list[Step]) -> tuple[Norm, int]:
    """A plain forward problem with as many of the first `steps` as it can take, and how many those are."""
    count = 0
    if steps and steps[0].kind == "add" and (added := steps[0].operand) and added.shape == problem.x.shape:
        problem, count = replace(problem, residual=added), 1
    if count < len(steps) and steps[count].kind in ACTIVATIONS:
        problem, count = replace(problem, activation=steps[count]), count + 1
    return problem, count


def _check_rank(x: Tensor) -> None:
    if not 2 <= x.rank <= 5:
        raise InputError(f"x {x.shape} must have 2 to 5 axes: N, C and any spatial ones")


def _like(tensor: Tensor) -> Tensor:
    order = layout_of(tensor) if tensor.rank > 1 else (0,)
    return packed(tensor.shape, tensor.dtype, order).canonical(order)
