"""Drills on the cache alone. Their entries are made up, and live in a temporary folder."""

import multiprocessing
import random
import re
import subprocess
import sys
import time
import warnings
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

from tuner.cache import Cache, Entry, Key
from tuner.graphs.operations import matmul_problem
from tuner.graphs.stages import AS_GIVEN, CudnnStage, Formulation, Ref
from tuner.graphs.tensor import packed
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Device, Libraries, Platform
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.program import Program, SerializedPlan

_PLATFORM = Platform(Device("Drill card", 90, 1, 1, 1, 1, 1, 1), Libraries("9.0.0", "0.0.0", "0.0.0"))
_CONTESTED_KEYS = 4
_LOOKUPS = 2000
# A program asks for the same few keys however large the cache is. Scattered hits range over all of them.
_KINDS = ("hit_us", "miss_us", "scattered_hit_us")


def crowd(folder: Path, processes: int, rounds: int) -> dict[str, Any]:
    """In each round a process writes a key of its own and a contested one, and reads both and another's."""
    context = multiprocessing.get_context("spawn")
    start, reports = context.Barrier(processes), context.Queue()
    shares = [range(number, rounds, processes) for number in range(processes)]
    crew = [context.Process(target=_write_and_read, args=(folder, s, start, reports)) for s in shares]
    try:
        for process in crew:
            process.start()
        counts = sum((reports.get(timeout=1800) for _ in crew), Counter())
    finally:
        for process in crew:
            if process.pid:
                process.kill()
                process.join()
    cache, expected = Cache(folder), rounds + _CONTESTED_KEYS
    counts["lost"] += sum(not _whole(cache.get(_key(number))) for number in range(expected))
    strays = sum(path.is_file() for path in folder.rglob("*")) - expected
    figures = {name: counts[name] for name in ("writes", "reads", "torn", "lost")}
    passed = not (counts["torn"] or counts["lost"] or strays)
    return {"passed": passed, "processes": processes, "rounds": rounds, **figures, "stray_files": strays}


def scale(folder: Path, few: int, many: int) -> dict[str, Any]:
    """Every entry is of one family, which is the worst case: they share one parent folder."""
    caches = {count: Cache(folder / str(count)) for count in (few, many)}
    for count, cache in caches.items():
        for number in range(count):
            cache.write(_entry(number, seed=0, most_code_bytes=1))
    chance, wrong = random.Random(0), 0
    times_us: dict[tuple[str, int], list[float]] = {}
    for _ in range(_LOOKUPS):  # interleaved, so that both sizes meet the same load
        for count, cache in chance.sample(list(caches.items()), 2):
            for kind in _KINDS:
                first, spread = count * (kind == "miss_us"), count if kind == "scattered_hit_us" else few
                key = _key(first + chance.randrange(spread))
                start_s = time.perf_counter()
                found = cache.get(key)
                times_us.setdefault((kind, count), []).append((time.perf_counter() - start_s) * 1e6)
                wrong += (found is not None) == (kind == "miss_us")
    sizes = []
    for count, cache in caches.items():
        figures = {kind: round(median(times_us[kind, count]), 1) for kind in _KINDS}
        for name, options in (("list_s", ()), ("list_all_s", ("--limit", "0"))):
            command = [sys.executable, "-m", "tuner", "cache", "list", "--cache", str(cache.folder), *options]
            start_s = time.perf_counter()
            text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            figures[name] = round(time.perf_counter() - start_s, 1)
            wrong += not re.search(f"{count:,} (entries|problems)", text)
        sizes.append({"entries": count, **figures})
    return {"passed": not wrong, "wrong_answers": wrong, "lookups": _LOOKUPS, "sizes": sizes}


def _write_and_read(folder: Path, share: range, start: Any, reports: Any) -> None:
    cache, counts, chance = Cache(folder), Counter[str](), random.Random(share.start)
    start.wait()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in share:
            own, contested = _CONTESTED_KEYS + number, number // share.step % _CONTESTED_KEYS
            for each in (own, contested):
                counts["writes"] += cache.put(_entry(each, seed=number, most_code_bytes=2**16))
            for each in (own, contested, _CONTESTED_KEYS + max(number + chance.randint(-16, 16), 0)):
                found = cache.get(_key(each))
                counts["reads"] += 1
                counts["torn"] += found is not None and not _whole(found)
                counts["lost"] += found is None and each in (own, contested)
    counts["torn"] += len(caught)  # a checksum that fails is a warning and a miss
    reports.put(counts)


def _key(number: int) -> Key:
    problem = matmul_problem(packed((number + 1, 32), "float16"), packed((32, 16), "float16"))
    return Key(problem, _PLATFORM, Limits())


def _code(seed: int, most_bytes: int) -> bytes:
    chance = random.Random(seed)
    return chance.randbytes(chance.randint(1, most_bytes))


def _entry(number: int, seed: int, most_code_bytes: int) -> Entry:
    """Its name says what its code must be, so that a mixture of two writes shows."""
    key, configs = _key(number), (EngineConfig(0),)
    formulation = Formulation(AS_GIVEN, (CudnnStage(key.problem, (Ref(0), Ref(1), Ref(2))),))
    program = Program(formulation, configs, (SerializedPlan(_code(seed, most_code_bytes)),))
    trial = Trial(Candidate(AS_GIVEN, configs), Outcome.TIMED, time_us=1.0)
    return Entry(key, f"{seed} {most_code_bytes}", 1, program, trial, trial, (trial,))


def _whole(entry: Entry | None) -> bool:
    if entry is None:
        return False
    return entry.program.binaries == (SerializedPlan(_code(*map(int, entry.name.split()))),)
