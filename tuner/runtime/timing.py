"""Timing a cached plan in this process."""

from tuner.cache import Entry
from tuner.cuda.driver import on_device
from tuner.cuda.failures import translating
from tuner.execution.executable import Executable
from tuner.knob_spaces.cold_weights import cold_weights
from tuner.measure.data import GuardedBuffer
from tuner.measure.kinds import random_inputs
from tuner.measure.rotation import Rotation
from tuner.measure.timing import FINAL_SAMPLE_US, Timer, repeats_for
from tuner.runtime.arrays import cupy_library


def time_entry(entry: Entry, ordinal: int) -> float:
    """The median microseconds of a run on random data, measured as the entry's search measured it."""
    cupy_library()
    import cupy

    problem = entry.key.problem
    executable = Executable(problem, entry.program, ordinal)
    with on_device(ordinal), translating("timing the plan"), cupy.cuda.Stream(non_blocking=True) as stream:
        buffers = [*random_inputs(problem), *(GuardedBuffer(out.span_bytes) for out in problem.outputs)]
        blocks = [GuardedBuffer(executable.workspace_bytes), GuardedBuffer(executable.constant_bytes)]
        pointers = [buffer.pointer for buffer in buffers]
        workspace, constants = (block.pointer for block in blocks)
        executable.prepare(pointers, workspace, constants, stream.ptr)
        timer = Timer(stream.ptr, entry.key.limits.cold_l2)
        repeats = repeats_for(entry.winner.time_us or 0.0, FINAL_SAMPLE_US)
        cold = cold_weights(problem, entry.key.platform.device) if entry.winner.cold_weights else None
        rotation = Rotation(problem, pointers, cold, stream.ptr)
        replay = rotation.capture(timer, executable, workspace, constants, repeats)
        time_us = timer.time(replay, samples=11).time_us
    del buffers, blocks, rotation, replay
    cupy.get_default_memory_pool().free_all_blocks(stream)  # no other stream could reuse them
    return time_us
