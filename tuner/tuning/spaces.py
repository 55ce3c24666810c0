"""The knob space of a graph."""

import os
from pathlib import Path

from tuner.errors import InputError
from tuner.graphs.builder import Graph
from tuner.graphs.formulations import first_formulation
from tuner.knob_spaces.space import KnobSpace
from tuner.providers.registry import Providers
from tuner.tuning.live import ordinal_of


def knob_space(graph: Graph, device: int | str | os.PathLike[str] | None = None) -> KnobSpace:
    """The engines that cuDNN has for a graph, with their knob ranges, notes and heuristic lists.

    For a group norm, they are those of our own kernels.

    `device` is a GPU's ordinal, by default the current one. With a device profile, no GPU is needed: the
    path of one, "h100" or "h200", or one that was written from specifications: "t4", "a100", "l40s", "b200"
    or "rtx5090".
    """
    if not isinstance(graph, Graph):
        raise InputError(f"graph must be a tuner.Graph, not a {type(graph).__name__}")
    problem = graph.problem()
    if isinstance(device, str | os.PathLike):
        providers = Providers.for_profile(Path(device))
    else:
        providers = Providers.for_device(ordinal_of(device))
    return providers.space(first_formulation(problem).stages[0])
