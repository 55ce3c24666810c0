"""Random problems, and two large ones, through the public functions and against PyTorch."""

import time
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

import tuner
from bench.gpu_drills_cases import LARGE_CASES, TOLERANCES, random_case, relative_error
from graphs.formulations import formulations
from graphs.problem import Problem
from graphs.stages import Contraction, Formulation
from tuner.backend.planner import Planner
from tuner.cache import open_cache
from tuner.errors import CudaError
from tuner.settings import current

# Every third problem has the time for our own kernels to compile, so that formulations can win.
_BUDGETS_S = (0.4, 0.03, 0.03)
_CHUNKS = 16


def random_problems(numbers: Sequence[int], seed: int, limit_s: float) -> dict[str, Any]:
    """The references are computed on the CPU, where they disturb no other slice's timings."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "other work was using the GPU")
    until_s, failures, ran = time.perf_counter() + limit_s, [], Counter[str]()
    worst = dict.fromkeys(TOLERANCES, 0.0)
    for number in numbers:
        if time.perf_counter() > until_s:
            break
        case = random_case(number, seed)
        ran[case.function] += 1
        tuner.configure(budget=_BUDGETS_S[number % len(_BUDGETS_S)])
        try:
            arrays = case.make_arrays(number)
            result = case.call({name: array.cuda() for name, array in arrays.items()}).cpu()
            error = relative_error(result, case.expected(arrays))
            worst[case.dtype] = max(worst[case.dtype], error)
            fault = "" if error <= TOLERANCES[case.dtype] else f"relative error {error:.2e}"
        except Exception as raised:
            fault = repr(raised)[:400]
        if fault:
            failures.append({"number": number, "case": repr(case), "fault": fault})
            print(failures[-1], flush=True)
    not_reached = list(numbers[ran.total() :])
    return {
        "passed": not failures and not not_reached,
        "ran": dict(ran),
        "failures": failures,
        "not_reached": not_reached,
        "worst_error": worst,
    } | _winners()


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

    return all(builds(stage.problem) for stage in formulation.stages if isinstance(stage, Contraction))


def _unfilled(shape: tuple[int, ...], innermost: int) -> torch.Tensor:
    return torch.empty(shape).movedim(innermost, -1).contiguous().movedim(-1, innermost)


def _winners() -> dict[str, Any]:
    winners = [summary.winner for summary in open_cache(current()).summaries()]
    return {
        "winners": dict(Counter(winner.candidate.formulation for winner in winners)),
        "noisy": sum(winner.noisy for winner in winners),
    }
