"""A made-up device whose times follow a formula, so that tests know the optimum. Nothing is measured."""

from math import log2

from msgspec.structs import replace

from tuner.graphs.builder import Graph
from tuner.graphs.stages import AS_GIVEN, Axis, Coordinate, CudnnStage, Formulation, Gather, Ref
from tuner.graphs.tensor import packed
from tuner.graphs.workload import Item
from tuner.knob_spaces.engines import Engine, EngineConfig, Knob
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Device, Libraries, Platform
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.measure.recording import Recorder, Recording
from tuner.search.finals import exhaustive_search
from tuner.search.trial_log import TrialLog

PLATFORM = Platform(
    Device("Synthetic", 90, 132, 232448, 2**25, 1_980_000, 2_619_000, 5120),
    Libraries("9.19.0", "13.0.0", "1.0.0"),
)


def conv_graph(dtype="float16", batch=8):
    graph = Graph()
    x = graph.input("x", (batch, 32, 16, 16), dtype, layout="nhwc")
    w = graph.input("w", (32, 32, 3, 3), dtype, layout="nhwc")
    graph.output("y", graph.conv(x, w, padding=1))
    return graph


PROBLEM = conv_graph().problem()


def config(engine, **knobs):
    return EngineConfig.of(engine, knobs)


def given(engine, **knobs):
    return Candidate(AS_GIVEN, (config(engine, **knobs),))


TILE, SPLIT = Knob("TILE_SIZE", 0, 7, 1), Knob("SPLIT_K", 1, 2048, 1)
SPACE = KnobSpace(
    12,
    (
        Engine(0),
        Engine(1, (TILE,), ("NONDETERMINISTIC",)),
        Engine(4, (TILE, Knob("STAGES", 0, 5, 1), SPLIT), ("TENSOR_CORE",)),
        Engine(6, (TILE,)),
        Engine(
            9, (Knob("SPLIT_K_SLC", 1, 128, 1), Knob("KERNEL_CFG", 0, 11, 1)), (), ("RUNTIME_COMPILATION",)
        ),
    ),
    heuristics=(
        config(1, TILE_SIZE=0),
        config(4, TILE_SIZE=2, STAGES=3, SPLIT_K=8),
        config(9, KERNEL_CFG=3, SPLIT_K_SLC=-1),
        config(4, TILE_SIZE=4, STAGES=2, SPLIT_K=6),
    ),
    fallbacks=(config(0),),
)
FIRST_CHOICE = given(1, TILE_SIZE=0)
OPTIMUM = given(4, TILE_SIZE=6, STAGES=3, SPLIT_K=12)
KERNEL_SPACE = KnobSpace(1, (Engine(0, (Knob("VECTOR", 0, 3, 1),)),), (config(0, VECTOR=0),))


def cudnn_time_us(chosen):
    """None where the config does not build."""
    knobs = dict(chosen.knobs)
    if chosen.engine == 4:
        if knobs["TILE_SIZE"] % 2 or knobs["STAGES"] not in (2, 3):
            return None
        return (
            50
            + abs(knobs["TILE_SIZE"] - 6)
            + 2 * (3 - knobs["STAGES"])
            + 9 * abs(log2(knobs["SPLIT_K"] / 12))
        )
    if chosen.engine == 9:
        return 70.0 + knobs["KERNEL_CFG"]
    return {0: 5000.0, 1: 100.0, 6: 80.0}[chosen.engine] + knobs.get("TILE_SIZE", 0)


def copy_then(problem, name, copies=1, elements=64):
    """A formulation of `copies` equal kernel stages and a cuDNN stage."""
    flat = packed((elements,), problem.dtype)
    copy = Gather(flat, flat, (Axis((elements,)),), (Coordinate(((0, 1),)),), (Ref(0), Ref(3)))
    product = CudnnStage(problem, (Ref(3), Ref(1), Ref(2)))
    return Formulation(name, (*[copy] * copies, product), (2 * elements,))


class SyntheticRunner:
    """`faults` gives a candidate's outcome in `run`, and `late_faults` in `finals`.

    `others` maps the name of a further formulation to the factor by which it scales the cuDNN stage,
    and `copied` to the elements that it copies, which set its floor.
    """

    platform = PLATFORM
    compile_slots = 3

    def __init__(
        self,
        space=SPACE,
        others=None,
        faults=None,
        late_faults=None,
        compile_s=0.2,
        slowdown=1,
        copied=None,
        plan_compile_s=None,
    ):
        self.copied, self.plan_compile_s, self.opened = copied or {}, plan_compile_s or compile_s, []
        self.space, self.others, self.compile_s, self.slowdown = space, others or {}, compile_s, slowdown
        self.faults, self.late_faults = faults or {}, late_faults or {}
        self.clock_s, self.blocked_s, self.most_in_flight = 0.0, 0.0, 0
        self.screened, self.ran, self.final_rounds, self.compiled_at_s = [], [], [], {}
        self.closed = False

    def now_s(self):
        return self.clock_s

    def open(self, problem, limits):
        self.limits = limits
        as_given = Formulation(AS_GIVEN, (CudnnStage(problem, (Ref(0), Ref(1), Ref(2))),))
        return (as_given, *(copy_then(problem, name, 2, self.copied.get(name, 64)) for name in self.others))

    def spaces(self, formulation):
        self.clock_s += 0.02
        self.opened.append(formulation)
        return (self.space,) if formulation == AS_GIVEN else (KERNEL_SPACE, KERNEL_SPACE, SPACE)

    def screen(self, candidate):
        self.clock_s += 0.0003
        self.screened.append(candidate)
        if cudnn_time_us(candidate.configs[-1]) is None:
            return Trial(candidate, Outcome.UNSUPPORTED, "no such kernel")
        needed, most = self._workspace_bytes(candidate), self.limits.max_workspace_bytes
        if most is not None and needed > most:
            return Trial(candidate, Outcome.OVER_WORKSPACE, "too large", workspace_bytes=needed)
        return None

    def ready(self, candidates, wait_s=0.0):
        due_s = [self._due_s(candidate) for candidate in candidates]
        in_flight = sum(at_s > self.clock_s for at_s in self.compiled_at_s.values())
        self.most_in_flight = max(self.most_in_flight, in_flight)
        if due_s:
            self.clock_s = max(self.clock_s, min(*due_s, self.clock_s + wait_s))
        return [candidate for candidate, at_s in zip(candidates, due_s, strict=True) if at_s <= self.clock_s]

    def run(self, candidate, cutoff_us=None):
        wait_s = max(self._due_s(candidate) - self.clock_s, 0.0)
        self.blocked_s += wait_s
        self.clock_s += wait_s + 0.005
        self.ran.append(candidate)
        return self._trial(candidate, self.faults, cutoff_us)

    def finals(self, candidates, seed):
        self.clock_s += 0.01 * len(candidates)
        self.final_rounds.append(list(candidates))
        trials = [self._trial(candidate, self.late_faults, None) for candidate in candidates]
        return [replace(trial, spread_us=0.25) if trial.time_us else trial for trial in trials]

    def close(self):
        self.closed = True

    def _trial(self, candidate, faults, cutoff_us):
        if candidate in faults:
            return Trial(candidate, faults[candidate], "planted")
        shared_bytes = {4: 200_000, 9: 100_000}.get(candidate.configs[-1].engine, 4096)
        sizes = {"workspace_bytes": self._workspace_bytes(candidate), "shared_memory_bytes": shared_bytes}
        if shared_bytes > (self.limits.max_shared_memory_bytes or shared_bytes):
            return Trial(candidate, Outcome.OVER_SHARED_MEMORY, "too large", **sizes)
        *kernels, last = candidate.configs
        time_us = cudnn_time_us(last) * self.others.get(candidate.formulation, 1)
        time_us = self.slowdown * (time_us + sum(4 - kernel.get("VECTOR") for kernel in kernels))
        dropped = cutoff_us is not None and time_us > 1.5 * cutoff_us
        return Trial(candidate, Outcome.TIMED, time_us=time_us, dropped=dropped, cost_s=0.005, **sizes)

    def _workspace_bytes(self, candidate):
        return 256 + 1024 * (candidate.configs[-1].get("SPLIT_K") or 0)

    def _due_s(self, candidate):
        *kernels, last = candidate.configs
        parts = [("kernel", kernel) for kernel in kernels] + [("cudnn", last)] * (last.engine == 9)
        takes_s = {"kernel": self.compile_s, "cudnn": self.plan_compile_s}
        due_s = [self.compiled_at_s.setdefault(part, self.clock_s + takes_s[part[0]]) for part in parts]
        return max(due_s, default=0.0)


def record(run=exhaustive_search, problems=(PROBLEM,), limits=None, **options):
    """A recording of `run(log)` over each problem."""
    recorded = []
    for number, problem in enumerate(problems):
        recorder = Recorder(SyntheticRunner(**options))
        run(TrialLog(recorder, problem, limits or Limits()))
        recorded.append(recorder.recorded(Item(f"layer{number}", problem, 2), run is exhaustive_search))
    return Recording(PLATFORM, tuple(recorded), SyntheticRunner.compile_slots)
