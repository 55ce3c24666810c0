import pytest

import tuner
from tests.problems import problem
from tuner.graphs.stages import AS_GIVEN
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate, Outcome
from tuner.measure.gpu_runner import GpuRunner, shared_runner
from tuner.providers.platform import libraries

pytestmark = pytest.mark.gpu

LAYER = "conv n=8 c=64 h=28 w=28 k=64 r=3 s=3 pad=1"
DEPTHWISE_WGRAD = "conv n=32 c=192 h=28 w=28 k=192 r=7 s=7 pad=3 groups=192 direction=wgrad dtype=bfloat16"


@pytest.fixture
def runner():
    with shared_runner(0) as runner:
        yield runner
        runner.close()


def given(config):
    return Candidate(AS_GIVEN, (config,))


def first_choice(runner):
    return given(runner.spaces(AS_GIVEN)[0].heuristics[0])


def test_known_wrong_configs_are_rejected(runner):
    if not libraries().cudnn.startswith("9.19.") or runner.platform.device.architecture != 90:
        pytest.skip("these engine ids belong to cuDNN 9.19 on Hopper")
    runner.open(problem(DEPTHWISE_WGRAD), Limits())
    textured = runner.run(given(EngineConfig.of(20, {"TILE_SIZE": 0, "USE_TEX": 1})))
    assert textured.outcome is Outcome.WRONG, textured

    knobs = (
        {"TILE_SIZE": t, "KBLOCK": k, "STAGES": s} for t in range(24) for k in range(6) for s in range(8)
    )
    splits = (given(EngineConfig.of(47, each | {"SPLIT_K": 746})) for each in knobs)
    split = runner.run(next(candidate for candidate in splits if not runner.screen(candidate)))
    assert split.outcome is Outcome.WRONG and 0.01 < split.error < 0.05, split

    assert runner.run(first_choice(runner)).outcome is Outcome.TIMED


def test_shared_memory_is_known_for_every_engine_and_held_to_the_limit(runner):
    runner.open(problem(LAYER), Limits())
    (space,) = runner.spaces(AS_GIVEN)
    configs = {config.engine: config for config in (*space.heuristics, *space.fallbacks)}
    trials = [runner.run(given(config)) for config in configs.values()]
    assert all(trial.shared_memory_bytes is not None for trial in trials), trials
    largest = max(trials, key=lambda trial: trial.shared_memory_bytes)
    assert largest.shared_memory_bytes > 48 * 1024

    runner.open(problem(LAYER), Limits(max_shared_memory_bytes=largest.shared_memory_bytes - 1))
    assert runner.run(largest.candidate).outcome is Outcome.OVER_SHARED_MEMORY


def test_a_runtime_compiled_winner_keeps_its_serialized_plan(runner):
    runner.open(problem("matmul m=256 n=256 k=256 bias=1 activation=silu"), Limits())
    (space,) = runner.spaces(AS_GIVEN)
    compiled = {engine.id for engine in space.engines if engine.runtime_compiled}
    firsts = {c.engine: given(c) for c in reversed(space.heuristics) if c.engine in compiled}
    assert runner.ready(list(firsts.values()), wait_s=60)
    for candidate in firsts.values():
        assert runner.run(candidate).outcome is Outcome.TIMED
        assert runner.program(candidate).binaries[0].code


def test_a_fault_and_a_time_out_cost_only_their_own_trials(monkeypatch):
    import cupy

    ours = cupy.arange(4)
    runner = GpuRunner(0, "tests.measure.services:Sabotaged")
    runner.open(problem(LAYER), Limits())
    candidate = first_choice(runner)
    with monkeypatch.context() as patch:  # on a busy host, compiling the faulty kernel takes a second
        patch.setattr("tuner.measure.gpu_runner._LEAST_TIMEOUT_S", 15.0)
        assert runner.run(candidate, -1).outcome is Outcome.CRASHED
    assert runner.run(candidate).outcome is Outcome.TIMED
    assert runner.run(candidate, -2).outcome is Outcome.TIMED_OUT
    assert runner.run(candidate).outcome is Outcome.TIMED
    runner.stop()
    assert ours.get().tolist() == [0, 1, 2, 3]


def test_winners_keep_to_the_limits():
    graph = tuner.Graph.from_problem(problem(f"{LAYER} direction=wgrad"))
    result = tuner.tune(graph, 0.3, max_workspace=0, max_shared_memory="48KiB", deterministic=True)
    assert result.winner.workspace_bytes == 0
    assert result.winner.shared_memory_bytes <= 48 * 1024
    notes = {engine.id: engine.numerical_notes for engine in tuner.knob_space(graph).engines}
    assert "NONDETERMINISTIC" not in notes[result.winner.candidate.configs[0].engine]
    assert {Outcome.OVER_WORKSPACE, Outcome.OVER_SHARED_MEMORY} <= {trial.outcome for trial in result.trials}


def test_a_restricted_space_is_searched():
    graph = tuner.Graph.from_problem(problem(LAYER))
    space = tuner.knob_space(graph)
    first = space.heuristics[0].engine
    result = tuner.tune(graph, 0.2, space=space.exclude(first))
    assert result.winner.candidate.configs[0].engine != first == result.baseline.candidate.configs[0].engine


def test_when_nothing_fits_the_error_says_what_is_needed():
    graph = tuner.Graph.from_problem(problem(LAYER))
    space = tuner.knob_space(graph)
    with pytest.raises(tuner.NoCandidateError, match="shared memory"):
        tuner.tune(graph, 0.3, config=space.heuristics[0], max_shared_memory=16)
