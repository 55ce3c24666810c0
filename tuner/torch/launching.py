"""Running a task's plan on PyTorch's tensors."""

from collections.abc import Sequence

import torch

from graphs.problem import Problem
from graphs.stages import ALIGNMENT_BYTES
from tuner.backend.driver import is_capturing, on_device
from tuner.runtime.arrays import library_of
from tuner.runtime.captures import capture_on
from tuner.runtime.executable import Executable
from tuner.runtime.launcher import Launcher
from tuner.torch.tasks import Task


class TaskPlan:
    """The inputs must be the task's: nothing is checked here.

    No problem of a task has constants, so a plan that repacks weights does so on every run.
    """

    def __init__(
        self, task: Task, problem: Problem, executable: Executable, replays_at_once: bool = False
    ) -> None:
        *inputs, self._out = task.tensors()
        self._step = -1 if task.swapped else 1
        self._executable = executable
        self._launcher = Launcher(
            problem, executable, [*inputs[:: self._step], self._out], eager=replays_at_once
        )
        library = library_of(torch.empty(0))
        assert library is not None
        self._library = library

    def run(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """At the least host cost, with the stream's lasting workspace."""
        return self._launcher.run(self._library, inputs[:: self._step])

    def run_pooled(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """With a workspace that goes back to the allocator, as PyTorch's own do.

        A CUDA graph's memory pool then reuses it, and Inductor, which accounts for every live block in its
        pools, finds none of ours.
        """
        executable, first = self._executable, inputs[0]
        aligned = [each.clone() if each.data_ptr() % ALIGNMENT_BYTES else each for each in inputs]
        out = first.new_empty_strided(self._out.shape, self._out.strides)
        pointers = [*(each.data_ptr() for each in aligned[:: self._step]), out.data_ptr()]
        size_bytes = executable.workspace_bytes
        workspace = first.new_empty(size_bytes, dtype=torch.uint8) if size_bytes else None
        address = 0 if workspace is None else workspace.data_ptr()
        stream = self._library.stream(executable.ordinal)
        with on_device(executable.ordinal):
            if is_capturing(stream):
                capture_on(stream).code.add(executable)
            executable.launch(pointers, address, 0, stream)
        return out
