"""Running plans on PyTorch's tensors. A sequence is one or several of them, queued by a single call."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple, Protocol

import torch

from tuner import torch_compat as compat
from tuner.cuda.driver import is_capturing, on_device
from tuner.execution.executable import Executable
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.graphs.tensor import Tensor, packed
from tuner.runtime.arrays import torch_library
from tuner.runtime.captures import capture_on
from tuner.runtime.launcher import Launcher
from tuner.torch.norms import AnyOp

# A larger workspace is not kept between runs, since `torch.cuda.empty_cache` could not free it.
MOST_KEPT_WORKSPACE_BYTES = 256 << 20

_pointer = torch.Tensor.data_ptr


class Code(Protocol):
    workspace_bytes: int

    def launch(self, pointers: Sequence[int], workspace: int, constants: int, stream: int) -> None: ...


class _MemoryLast:
    """A plan that takes its repacked constants and its workspace after its tensors, if it has them."""

    workspace_bytes = 0

    def __init__(self, plan: Executable, repacks: bool = False, runs: bool = True) -> None:
        self.plan, self.repacks, self.runs = plan, repacks, runs

    def launch(self, pointers: Sequence[int], workspace: int, constants: int, stream: int) -> None:
        plan, own = self.plan, list(pointers)
        workspace = own.pop() if plan.workspace_bytes else 0
        constants = own.pop() if plan.constant_bytes else 0
        if self.repacks:
            plan.prepare(own, workspace, constants, stream)
        if self.runs:
            plan.launch(own, workspace, constants, stream)


class Step(NamedTuple):
    """`slots` number the sequence's tensors: the inputs, and then those that it makes."""

    code: Code
    slots: Sequence[int]


def plan_step(op: AnyOp, plan: Executable, inputs: Sequence[int], *outputs: int) -> Step:
    return Step(plan, (*inputs[:: -1 if op.swapped else 1], *outputs))


def addressable(tensor: torch.Tensor) -> torch.Tensor:
    """A copy if it is misaligned, or is one of autograd's tensors of zeros, which have no memory."""
    pointer = _pointer(tensor)
    return tensor.clone() if pointer % ALIGNMENT_BYTES or not pointer else tensor


def single(
    op: AnyOp, plan: Executable, given_repacked: bool = False, given_output: bool = False
) -> "LaunchSequence":
    """For an operator. Each run makes its workspace, as Inductor allows no lasting block in its pools.

    After the op's inputs it takes what `repacked` gave, and then the output, if they are to be given.
    """
    tensors = op.tensors()
    repacks = bool(plan.constant_bytes) and not given_repacked
    made = _blocks(plan.constant_bytes * repacks, plan.workspace_bytes)
    count = len(tensors) - op.results
    first_made = count + given_repacked + given_output * op.results
    memory = [count] * given_repacked + list(range(first_made, first_made + len(made)))
    first_out = count + given_repacked if given_output else first_made + len(made)
    step = plan_step(op, plan, range(count), *range(first_out, first_out + op.results))
    if memory:
        step = Step(_MemoryLast(plan, repacks), (*step.slots, *memory))
    return LaunchSequence([step], made if given_output else made + tensors[count:], plan.ordinal)


def repacked(op: AnyOp, plan: Executable, constants: Sequence[torch.Tensor]) -> torch.Tensor:
    """The op's constant inputs in the plan's own form, as bytes."""
    count, made = len(constants), _blocks(plan.constant_bytes, plan.workspace_bytes)
    # No other tensor is touched, so any pointer will do for those.
    slots = [op.constants.index(place) if place in op.constants else 0 for place in range(len(op.tensors()))]
    step = Step(_MemoryLast(plan, repacks=True, runs=False), (*slots, *range(count, count + len(made))))
    block = LaunchSequence([step], made, plan.ordinal).run_pooled(constants)[count]
    return block.view(torch.uint8)[: plan.constant_bytes]


def _blocks(*sizes_bytes: int) -> list[Tensor]:
    return [packed((ceil(size / 4),), "float32") for size in sizes_bytes if size]


class LaunchSequence:
    """Steps that run in order. The inputs are not checked.

    Both ways to run it give the inputs followed by the tensors `made`. It keeps no repacked constants.
    """

    def __init__(self, steps: Sequence[Step], made: Sequence[Tensor], ordinal: int) -> None:
        self.made, self.ordinal = made, ordinal
        self._steps = _Steps(steps, ordinal)
        self._dtypes = [getattr(torch, tensor.dtype) for tensor in made]
        self._launcher: Launcher | None = None

    @property
    def counts(self) -> tuple[int, int]:
        """The runs that no replay served, and the replays that were made."""
        return (self._launcher.direct_launches, self._launcher.captures) if self._launcher else (0, 0)

    def start(self, eager: bool = False, replays: bool = True) -> Launcher:
        self._library = torch_library()
        self._makers = [self._library.maker(tensor, self.ordinal) for tensor in self.made]
        # Without tensors it does not look for managed memory, which PyTorch's allocator never hands out.
        self._launcher = Launcher(self._steps, (), (), (), eager=eager, replays=replays)
        return self._launcher

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """At the least host cost, with the stream's lasting workspace."""
        if self._steps.workspace_bytes > MOST_KEPT_WORKSPACE_BYTES:
            return self.run_pooled(inputs)
        launcher, ordinal = self._launcher or self.start(), self.ordinal
        if compat.current_device() != ordinal:
            with torch.cuda.device(ordinal):
                return self.run(inputs)
        tensors = [*inputs, *[make() for make in self._makers]]
        pointers = list(map(_pointer, tensors))
        for pointer in pointers:
            if pointer % ALIGNMENT_BYTES or not pointer:
                return self.run_pooled(inputs)
        try:
            launcher.run_bound(self._library, (), pointers, self._library.stream(ordinal))
        except MemoryError:
            return self.run_pooled(inputs)  # which raises PyTorch's own error, if there is still no room
        return tensors

    def run_pooled(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Never replayed, with a workspace that goes back to the allocator for a graph's pool to reuse."""
        first, stream = inputs[0], torch_library().stream(self.ordinal)
        aligned = list(map(addressable, inputs))
        made = [
            first.new_empty_strided(tensor.shape, tensor.strides, dtype=dtype)
            for tensor, dtype in zip(self.made, self._dtypes, strict=True)
        ]
        pointers = list(map(_pointer, aligned + made))
        workspace = first.new_empty(self._steps.workspace_bytes, dtype=torch.uint8)
        with on_device(self.ordinal):
            if is_capturing(stream):
                capture_on(stream).code.add(self._steps)
            self._steps.launch(pointers, _pointer(workspace), 0, stream)
        return [*inputs, *made]


class _Steps:
    """Steps in the form that a Launcher takes. They share one workspace."""

    constant_bytes = 0

    def __init__(self, steps: Sequence[Step], ordinal: int) -> None:
        self.steps, self.ordinal = steps, ordinal
        self.workspace_bytes = max(step.code.workspace_bytes for step in steps)

    def prepare(self, pointers: Sequence[int], workspace: int, constants: int, stream: int) -> None:
        """There are no constants to repack."""

    def launch(self, pointers: Sequence[int], workspace: int, constants: int, stream: int) -> None:
        for code, slots in self.steps:
            code.launch([pointers[slot] for slot in slots], workspace, 0, stream)
