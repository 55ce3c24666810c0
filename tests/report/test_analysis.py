from tests.problems import problem
from tuner.graphs.formulations import formulations
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.report.analysis import by_engines, knob_effects, rejections
from tuner.report.stages import stage_texts


def timed(time_us, engine=7, **knobs):
    return Trial(Candidate("as_given", (EngineConfig.of(engine, knobs),)), Outcome.TIMED, time_us=time_us)


def test_a_knob_gets_no_credit_for_another_that_moved_with_it():
    # TILE alone sets the time. STAGES=1 is mostly seen with the slow tile, and SPLIT never moves alone.
    trials = [
        timed(10, TILE=0, STAGES=0, SPLIT=0),
        timed(30, TILE=1, STAGES=0, SPLIT=0),
        timed(30, TILE=1, STAGES=1, SPLIT=0),
        timed(90, TILE=2, STAGES=1, SPLIT=1),
        timed(5, engine=8, TILE=3, STAGES=0, SPLIT=0),
    ]
    groups = by_engines(trials)
    assert list(groups) == ["engine 8", "engine 7"]
    effects = knob_effects("engine 7", groups["engine 7"])
    assert [(effect.knob, effect.ratio) for effect in effects] == [("TILE", 3), ("STAGES", 1)]


def test_reasons_that_differ_only_in_figures_are_one_kind():
    reasons = ["wrote to its inputs", "error 1.5e-03 is over 1e-03", "error 2.0e+01 is over 1e-03"]
    trials = [Trial(timed(1).candidate, Outcome.WRONG, reason) for reason in reasons]
    found = rejections(trials, {"timed": 9, "wrong": 3, "unsupported": 40})
    assert [(each.outcome, each.count, each.reasons) for each in found] == [
        (Outcome.UNSUPPORTED, 40, []),
        (Outcome.WRONG, 3, [(reasons[1], 2), (reasons[0], 1)]),
    ]


def test_stages_in_words():
    conv = problem("conv n=2 c=8 h=9 w=9 k=4 r=3 s=3 activation=relu")
    texts = {each.name: stage_texts(each.stages, conv) for each in formulations(conv)}
    assert texts["unfused"] == [
        "cuDNN computes y from x and w: conv 2x8x9x9 k4 3x3 fp16 nhwc",
        "Our copy kernel applies relu to y in place",
    ]
    assert texts["patches"][0] == "Our copy kernel expands x (2x8x9x9) into scratch 1 (2x72x7x7)"
    assert texts["patches"][-1].endswith("into y (2x4x7x7), applying relu")
