"""A formulation's stages in words."""

from collections.abc import Sequence

from tuner.graphs.describe import describe
from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import Gather, Ref, Stage, written_refs
from tuner.graphs.tensor import Tensor


def stage_texts(stages: Sequence[Stage], problem: AnyProblem) -> list[str]:
    """Such as "Our copy kernel expands x (8x3x9x9) into scratch 1 (8x4x9x9)"."""
    return [_stage_text(stage, problem) for stage in stages]


def _stage_text(stage: Stage, problem: AnyProblem) -> str:
    names = [_buffer_name(ref, problem) for ref in stage.refs]
    target = " and ".join(_buffer_name(ref, problem) for ref in written_refs(stage))
    if stage.problem is None:
        return _gather_text(stage, names[0], target)
    sources = " and ".join(names[: len(stage.problem.names[0])])
    return f"{stage.traits.title} computes {target} from {sources}: {describe(stage.problem)}"


def _gather_text(stage: Gather, source: str, target: str) -> str:
    steps = ", ".join(step.kind for step in stage.epilogue)
    before, after = stage.source, stage.target
    if steps and stage.refs[0] == stage.refs[-1] and before == after:
        return f"Our copy kernel applies {steps} to {target} in place"
    if stage.sums:
        verb = "sums"
    elif before.elements == after.elements:
        verb = "copies" if (before.shape, before.order) == (after.shape, after.order) else "rearranges"
    else:
        verb = "expands" if before.elements < after.elements else "copies part of"
    text = f"Our copy kernel {verb} {source} ({_sizes(before)}) into {target} ({_sizes(after)})"
    if before.dtype != after.dtype:
        text += f" as {after.dtype}"
    return f"{text}, applying {steps}" if steps else text


def _buffer_name(ref: Ref, problem: AnyProblem) -> str:
    inputs, outputs = problem.names
    names = [*inputs, *["an operand of the epilogue"] * (len(problem.inputs) - len(inputs)), *outputs]
    return names[ref.buffer] if ref.buffer < len(names) else f"scratch {ref.buffer - len(names) + 1}"


def _sizes(tensor: Tensor) -> str:
    return "x".join(map(str, tensor.shape))
