"""Drills on whole runs of `cudnn-tuner tune`: killed, interrupted, or given a cache that is in trouble."""

import fcntl
import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import struct
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from statistics import median
from typing import Any

from bench.drills import tune
from tuner.cache import Cache, Key
from tuner.cache.checking import check_files
from tuner.cache.locks import MARKER
from tuner.knob_spaces.limits import Limits

_ROOT = Path(__file__).parents[2]
_FINISHED = re.compile(r"^\[(\d+)/\d+\] (?!.*failed)", re.MULTILINE)
_FLOCK = struct.Struct("hhqqi4x")
_GRACE_S = 5.0  # for the kernel to end a worker, which may still be starting
_PRELOADED = [
    __name__,
    "tuner.cli.app",
    "tuner.tuning.searches",
    "tuner.search.search",
    "tuner.measure.gpu_runner",
]
_HARM = ("lost", "damaged", "workers_left", "locks_left")

# Each runs in a mount namespace of its own, with the cache folder as $0.
_MOUNTS = {
    "full_disk": 'mount -t tmpfs -o size=4k none "$0" && head -c 4096 /dev/zero > "$0/filler"',
    "read_only": 'mount -t tmpfs -o ro none "$0"',
}


def kills(folder: Path, count: int) -> dict[str, Any]:
    """Each kill picks a problem, and a moment in the time that this problem took in a whole run.

    Moments drawn over a whole run would mostly fall in its start, when there is nothing to lose.
    """
    workloads, chance = tune.write_workloads(folder), random.Random(0)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    counts: Counter[str] = Counter()
    finished: Counter[int] = Counter()
    spans_s: list[float] = []
    while counts["kills"] < count:
        (place := folder / "run").mkdir()
        (place / "log").touch()
        process = context.Process(target=_forked_run, args=(place, workloads), daemon=True)
        process.start()
        if not spans_s:
            spans_s = [_await(process, place, number + 1) for number in range(len(workloads))]
            process.join()
        else:
            number = chance.randrange(len(workloads))
            _await(process, place, number)
            process.join(chance.uniform(0, spans_s[number]))
        busy = {
            "with_a_worker": bool(_processes_in(place) - {process.pid}),
            "with_a_lock": _is_locked(place / "cache"),
        }
        process.kill()
        process.join()
        log = (place / "log").read_text()
        if process.exitcode == -signal.SIGKILL:
            counts.update(busy, kills=1)
            finished[len(_FINISHED.findall(log))] += 1
        elif process.exitcode:
            raise RuntimeError(f"a run ended with status {process.exitcode}: {log[-2000:]}")
        counts.update(_aftermath(place, log))
        shutil.rmtree(place)
    figures = {name: counts[name] for name in ("kills", "with_a_worker", "with_a_lock", "finished", *_HARM)}
    by_progress = [finished[number] for number in range(len(workloads) + 1)]
    passed = not any(counts[name] for name in _HARM)
    return {"passed": passed, **figures, "kills_by_problems_finished": by_progress}


def interrupts(folder: Path, count: int) -> dict[str, Any]:
    """SIGINT goes to the process group, as a terminal sends it. The time runs until the process has gone."""
    workloads, chance = tune.write_workloads(folder), random.Random(0)
    counts: Counter[str] = Counter()
    stops_s: list[float] = []
    for number in range(10 * count):
        if len(stops_s) == count:
            break
        (place := folder / f"run-{number}").mkdir()
        with _start(place, workloads) as process:
            assert process.stderr
            log, wanted = "", chance.randint(1, len(workloads) // 2)
            while len(_FINISHED.findall(log)) < wanted and (line := process.stderr.readline()):
                log += line
            time.sleep(chance.uniform(0, 0.1))
            start_s = time.perf_counter()
            os.killpg(process.pid, signal.SIGINT)
            log += process.stderr.read()
            process.communicate(timeout=600)
        if len(_FINISHED.findall(log)) == len(workloads):
            continue  # the signal came too late to interrupt anything
        stops_s.append(time.perf_counter() - start_s)
        counts["clean_exits"] += process.returncode == 130 and "Traceback" not in log
        counts.update(_aftermath(place, log))
    figures = {name: counts[name] for name in ("clean_exits", "finished", *_HARM)}
    stops = {"median_stop_s": round(median(stops_s), 2), "longest_stop_s": round(max(stops_s), 2)}
    passed = counts["clean_exits"] == count and not any(counts[name] for name in _HARM)
    return {"passed": passed, "interrupts": count, **figures, **stops}


def troubles(folder: Path) -> dict[str, Any]:
    cases = {name: trouble(folder / name, name) for name in (*_MOUNTS, "missing", "truncated", "bit_flipped")}
    return {"passed": all(case and case["passed"] for case in cases.values()), "cases": cases}


def trouble(place: Path, name: str) -> dict[str, Any] | None:
    """Tune two problems on a troubled cache. None where the system forbids the mount that this needs."""
    place.mkdir()
    workloads, cache, prefix = tune.write_workloads(place)[:2], place / "cache", []
    if name in _MOUNTS:
        cache.mkdir()
        prefix = [
            "unshare",
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            f'{_MOUNTS[name]} && exec "$@"',
            str(cache),
        ]
        if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
            return None
    elif name != "missing":
        _start(place, workloads).communicate(timeout=600)
        for path in cache.rglob("*.entry"):
            data = bytearray(path.read_bytes())
            data[len(data) // 2] ^= 1
            path.write_bytes(data if name == "bit_flipped" else data[: len(data) // 2])
    process = _start(place, [*workloads, "--json"], prefix)
    out, log = process.communicate(timeout=600)
    results = json.loads(out)["counts"]["searched"] if process.returncode == 0 else 0
    messages = [line for line in log.splitlines() if line.startswith("warning: ")]
    stored = sum(check.status == "intact" for check, _ in check_files(Cache(cache)))
    expected = (len(workloads), name != "missing", 0 if name in _MOUNTS else len(workloads))
    message = re.sub(rf"{re.escape(str(cache))}[^\s:]*", "PATH", messages[0]) if messages else ""
    passed = (results, bool(messages), stored) == expected and "Traceback" not in log
    return {"passed": passed, "results": results, "stored": stored, "message": message}


def _start(place: Path, arguments: list[str], prefix: list[str] | None = None) -> "subprocess.Popen[str]":
    command = [*(prefix or ()), sys.executable, "-m", "bench.drills.tune", *arguments, "--cache", "cache"]
    paths = os.pathsep.join(filter(None, (str(_ROOT), os.environ.get("PYTHONPATH"))))
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    variables = os.environ | {"PYTHONPATH": paths}
    return subprocess.Popen(command, cwd=place, env=variables, text=True, start_new_session=True, **pipes)


def _forked_run(place: Path, workloads: list[str]) -> None:
    sys.path.insert(0, str(_ROOT))
    os.chdir(place)
    log = os.open("log", os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    tune.tune([*workloads, "--cache", "cache"])


def _await(process: BaseProcess, place: Path, problems: int) -> float:
    """The seconds from now until the run has reported this many problems, or has ended."""
    start_s = time.perf_counter()
    while process.exitcode is None and len(_FINISHED.findall((place / "log").read_text())) < problems:
        if time.perf_counter() - start_s > 600:
            raise TimeoutError(f"the run in {place} did not reach problem {problems}")
        time.sleep(0.003)
    return time.perf_counter() - start_s


def _aftermath(place: Path, log: str) -> dict[str, int]:
    cache, recording = Cache(place / "cache"), tune.recording()
    locks_left = _is_locked(cache.folder)
    deadline_s = time.perf_counter() + _GRACE_S
    while (left := _processes_in(place)) and time.perf_counter() < deadline_s:
        time.sleep(0.01)
    items = [recording.items[int(number) - 1] for number in _FINISHED.findall(log)]
    return {
        "finished": len(items),
        "lost": sum(cache.get(Key(item.problem, recording.platform, Limits())) is None for item in items),
        "damaged": sum(check.status != "intact" for check, _ in check_files(cache)),
        "workers_left": len(left),
        "locks_left": locks_left,
    }


def _processes_in(place: Path) -> set[int]:
    """A run's workers inherit its working directory, which finds them after their parent has gone."""
    found = set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if os.readlink(f"/proc/{name}/cwd") == str(place):
                found.add(int(name))
    return found


def _is_locked(cache_folder: Path) -> bool:
    with suppress(FileNotFoundError), open(cache_folder / MARKER, "rb") as file:
        anywhere = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        return bool(_FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, anywhere))[0] != fcntl.F_UNLCK)
    return False
