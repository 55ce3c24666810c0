"""Random problems, and two large ones, through the public functions and against PyTorch."""

import random
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from typing import Any

import torch

import tuner
from bench.drills.cases import HARD_DATA, LARGE_CASES, TOLERANCES, Case, random_case, relative_error
from tuner.cache import open_cache
from tuner.errors import CudaError
from tuner.graphs.formulations import formulations
from tuner.graphs.problem import Problem
from tuner.graphs.stages import CudnnStage, Formulation
from tuner.providers.cudnn.planner import Planner
from tuner.settings import current

# Every third problem has the time for our own kernels to compile, so that formulations can win.
_BUDGETS_S = (0.4, 0.03, 0.03)
_CHUNKS = 16
_MOST_RATIO = 3.0
_MOST_DRAWS, _ENOUGH_ELEMENTS = 32, 1024


def random_problems(numbers: Sequence[int], seed: int, limit_s: float) -> dict[str, Any]:
    """Each on hard data, where its error against float64 may be three times PyTorch's own."""
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    warnings.filterwarnings("ignore", "other work was using the GPU")
    until_s, failures, ran = time.perf_counter() + limit_s, [], Counter[str]()
    worst = dict.fromkeys(TOLERANCES, 0.0)
    for number in numbers:
        if time.perf_counter() > until_s:
            break
        case, kind = random_case(number, seed), random.Random(number).choice(HARD_DATA)
        ran[case.function] += 1
        tuner.configure(budget=_BUDGETS_S[number % len(_BUDGETS_S)])
        try:
            ours, theirs = _errors(case, kind, number)
            ratio = ours / theirs if theirs else inf if ours else 1.0
            worst[case.dtype] = max(worst[case.dtype], round(ratio, 2))
            fault = "" if ratio <= _MOST_RATIO else f"error {ours:.2e}, where PyTorch's is {theirs:.2e}"
        except Exception as raised:
            fault = repr(raised)[:400]
        if fault:
            stored = open_cache(current()).summaries(case.problem(case.make_arrays(0)))
            winner = next((str(each.winner.candidate) for each in stored), None)
            failures.append(
                {"number": number, "case": repr(case), "data": kind, "winner": winner, "fault": fault}
            )
            print(failures[-1], flush=True)
    not_reached = list(numbers[ran.total() :])
    return {
        "passed": not failures and not not_reached,
        "ran": dict(ran),
        "failures": failures,
        "not_reached": not_reached,
        "worst_ratio": worst,
    } | _winners()


def _errors(case: Case, kind: str, number: int) -> tuple[float, float]:
    """Ours and PyTorch's. A small result is drawn several times, as a few elements can be lucky."""
    results: list[list[torch.Tensor]] = []
    while len(results) < _MOST_DRAWS and sum(each[0].numel() for each in results) < _ENOUGH_ELEMENTS:
        arrays = case.hard_arrays(number * _MOST_DRAWS + len(results), kind)
        on_gpu = {name: array.cuda() for name, array in arrays.items()}
        sides = (case.expected(arrays), case.call(on_gpu), case.in_pytorch(on_gpu))
        results.append([side.cpu() for side in sides])
    expected, ours, theirs = map(torch.stack, zip(*results, strict=True))
    return relative_error(ours, expected), relative_error(theirs, expected)


def large() -> dict[str, Any]:
    """Each part of the result is judged alone, so that a wrong tail cannot hide in a right whole."""
    found = []
    for case in LARGE_CASES:
        try:
            arrays = case.make_arrays(0, "cuda")
            torch.cuda.synchronize()
            result, (name, first) = case.call(arrays), next(iter(arrays.items()))
            parts = zip(result.chunk(_CHUNKS), first.chunk(_CHUNKS), strict=True)
            errors = [relative_error(got, case.expected(arrays | {name: part})) for got, part in parts]
            most_bytes = max(first.nbytes, result.nbytes)
            passed = most_bytes > 2**31 and all(error <= TOLERANCES[case.dtype] for error in errors)
            found.append(
                {"passed": passed, "function": case.function, "bytes": most_bytes, "error": max(errors)}
            )
        except Exception as raised:
            found.append({"passed": False, "function": case.function, "fault": repr(raised)[:400]})
    torch.cuda.empty_cache()
    return {"passed": all(each["passed"] for each in found), "cases": found} | _winners()


def dry_run(numbers: Sequence[int], seed: int) -> dict[str, Any]:
    """Without a GPU: PyTorch takes each case, and cuDNN builds a formulation of it for an H200."""
    planner, failures, first = Planner.for_profile("h200"), [], Counter[str]()
    undecided: list[int | str] = []  # without a device, a matmul builds only as a convolution
    cases = [(number, random_case(number, seed)) for number in numbers]
    for number, case in [*cases, *(("large", case) for case in LARGE_CASES)]:
        if number == "large":
            with torch.device("meta"):
                arrays = {name: _unfilled(*spec) for name, spec in case.arrays.items()}
        else:
            arrays = case.make_arrays(number)
        problem = case.problem(arrays)
        name = next((each.name for each in formulations(problem) if _builds(each, planner)), None)
        if tuple(case.expected(arrays).shape) != problem.out.shape:
            failures.append({"number": number, "case": repr(case), "fault": "the shapes differ"})
        elif name is None and not problem.conv:
            undecided.append(number)
        elif name is None:
            failures.append({"number": number, "case": repr(case), "fault": "nothing builds"})
        else:
            first[name] += 1
    return {
        "passed": not failures,
        "failures": failures,
        "undecided": undecided,
        "first_that_builds": dict(first),
    }


def _builds(formulation: Formulation, planner: Planner) -> bool:
    def builds(problem: Problem) -> bool:
        space = planner.space(problem)
        for config in (*space.heuristics, *space.fallbacks):
            with suppress(CudaError):
                planner.screen(problem, config)
                planner.build(problem, config)
                return True
        return False

    return all(builds(stage.problem) for stage in formulation.stages if isinstance(stage, CudnnStage))


def _unfilled(shape: tuple[int, ...], innermost: int) -> torch.Tensor:
    return torch.empty(shape).movedim(innermost, -1).contiguous().movedim(-1, innermost)


def _winners() -> dict[str, Any]:
    winners = [summary.winner for summary in open_cache(current()).summaries()]
    return {
        "winners": dict(Counter(winner.candidate.formulation for winner in winners)),
        "noisy": sum(winner.noisy for winner in winners),
    }
