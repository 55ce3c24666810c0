"""A plan that is sure to have several stages, a workspace and repacked constants, made without a search."""

from functools import cache

import tuner
from tuner.cache import Entry, Key
from tuner.execution.executable import Executable
from tuner.graphs.formulations import formulations
from tuner.graphs.stages import CudnnStage
from tuner.knob_spaces.limits import Limits
from tuner.memory_plan import memory_plan
from tuner.program import Program
from tuner.providers.registry import Providers
from tuner.runtime.allocators import resolve_allocator

X, W, Y = (2, 5, 12, 12), (16, 5, 3, 3), (2, 16, 10, 10)


def graph():
    g = tuner.Graph()
    x = g.input("x", X, "float16", layout="nhwc")
    g.output("y", g.conv(x, g.input("w", W, "float16", layout="nhwc", constant=True)))
    return g


def first_config(stage, providers):
    space = providers.provider_for(stage).space(stage)
    for config in space.heuristics + space.fallbacks:
        if not isinstance(stage, CudnnStage):
            return config
        if not space.engine(config.engine).runtime_compiled:
            try:
                providers.load(stage, config, None)
            except tuner.CudaError:
                continue
            return config
    return None


def program(providers):
    problem = graph().problem()
    for formulation in formulations(problem):
        memory = memory_plan(problem, formulation)
        if memory.constant_bytes and memory.scratch_bytes:
            configs = tuple(first_config(stage, providers) for stage in formulation.stages)
            if None not in configs:
                return Program(formulation, configs, (None,) * len(configs))
    raise AssertionError("no formulation both repacks the filter and needs scratch")


@cache
def built():
    providers, problem = Providers.for_device(0), graph().problem()
    chosen = program(providers)
    trial = tuner.Trial(tuner.Candidate(chosen.formulation.name, chosen.configs), tuner.Outcome.TIMED)
    entry = Entry(Key(problem, providers.platform, Limits()), "staged", 1, chosen, trial, trial)
    return entry, Executable(problem, chosen, 0)


def plan(allocator=None):
    return tuner.Plan(graph(), *built(), allocator and resolve_allocator(allocator))
