"""What bench.layers does without a GPU."""

import argparse
from concurrent.futures import wait
from math import inf

from msgspec.structs import replace

from bench.layers import eight_bit, problems, summary, sweep
from tests.problems import problem
from tuner.graphs.formulations import formulations
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Outcome, Trial
from tuner.providers.registry import Providers


def chosen(*words):
    problems.add_arguments(parser := argparse.ArgumentParser())
    return [item.problem for _, item in problems.chosen(parser.parse_args(words))]


def test_linear_layers_at_each_number_of_tokens():
    layers = chosen("vit-b16", "bert-base", "llama3-8b", "--tokens", "1,4096")
    assert len(layers) == 20 and {layer.a.shape[0] for layer in layers} == {1, 4096}
    assert problem("matmul m=1 n=4096 k=14336 trans_b=1") in layers


def test_kinds_and_samples():
    assert len(set(chosen("resnet50", "--sample", "7"))) == 7
    assert {layer.w.shape[1:] for layer in chosen("convnext-tiny", "--only", "depthwise")} == {(1, 7, 7)}
    grouped = problem("conv n=2 c=16 h=9 w=9 k=16 r=3 s=3 groups=4 layout=nchw")
    assert problems.kinds_of(grouped) == ["channels-first", "grouped"]


def test_the_summary_has_each_kind_warm_and_cold():
    def row(name, kinds, tuned_us, pytorch_us):
        sides = {"tuned": tuned_us, "pytorch": pytorch_us}
        sides = {side: {"time_us": us, "cold_us": us + 10, "fault": ""} for side, us in sides.items()}
        return sides | {"workload": "w", "problem": name, "kinds": kinds, "floor_us": 5, "formulation": "f"}

    text = summary.summary([row("fast", ["grouped"], 10, 80), row("slow", [], 100, 50)])
    assert "w, 2 problems: 2.000x warm (worst 0.50)" in text
    assert "grouped, 1 problems: 8.000x warm (worst 8.00), 4.500x cold" in text
    assert "86.4% 20.0x slow" in text


def test_the_8_bit_cases_and_their_targets():
    def cases(*words):
        arguments = eight_bit.parsed([*words, "--output", "unwritten.json"])
        return list(arguments.cases(arguments))

    layers = cases("int8")
    assert len(layers) == 7 and all(
        case.item.problem.x.shape == case.rival.problem.x.shape for case in layers
    )
    matmuls = cases("fp8", "--scale", "row+channel", "--accumulation", "precise,fast", "--tokens", "16")
    wanted = problem("matmul m=16 n=4096 k=14336 trans_b=1 dtype=fp8 out_dtype=bf16 scale=row+channel")
    assert [case.fast_accumulation for case in matmuls if case.item.problem == wanted] == [False, True]
    rows = [{"workload": "fp8", "speedup": each, "ours": {"fault": ""}} for each in (1.3, 1.0, 0.97)]
    assert eight_bit.summary(rows[:2]).endswith("1.140x (worst 1.000x); target 1.08x met")
    assert eight_bit.summary([rows[0], rows[2]]).endswith("missed")


class Runner(sweep.SweepRunner):
    """Takes the real binaries, and gives each rank the outcome that is set for it."""

    def __init__(self, *outcomes):
        self.outcomes = outcomes

    def open(self, problem, limits): ...

    def close(self): ...

    def run(self, candidate, cutoff_us):
        assert all(binary.code for binary in self.program(candidate).binaries)
        outcome = self.outcomes[self.ranked[candidate].rank]
        if isinstance(outcome, Outcome):
            return Trial(candidate, outcome, "a reason")
        return Trial(candidate, Outcome.TIMED, time_us=outcome)

    def finals(self, candidates, seed):
        return [replace(self.run(each, None), hard_checked=True) for each in candidates]


def test_a_sweep_reports_the_best_rank_and_gives_up_a_formulation_that_crashes():
    layer, providers = (
        problem("conv n=4 c=32 h=20 w=20 k=32 r=3 s=3 pad=1 groups=32"),
        Providers.for_profile("h100"),
    )
    matching, pool = (
        [f for f in formulations(layer) if f.name == "depthwise"],
        sweep.TimedPool(providers.platform),
    )
    pool.slots = 1
    try:
        ranked = sweep.shortlist(matching, 4, providers.space, providers.platform, Limits(), pool)
        wait(future for each in ranked for future in each.compiles)
        configs = sweep.Sweep(Runner(9.0, 4.0, Outcome.CRASHED, 1.0), pool, Limits(), inf).configs(
            layer, ranked, 8
        )
    finally:
        pool.stop()
    text = sweep.line({"problem": "p", "pytorch_us": 8.0, "floor_us": 2.0, "configs": configs})
    assert "best 4.0 2.00x depthwise #1" in text and "#0 9.0 compile" in text
    assert "1 crashed (depthwise #2 a reason) ! 1 not run" in text
