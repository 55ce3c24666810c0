"""Our own kernels at odd sizes under compute-sanitizer, each buffer an allocation of its exact size.

python -m bench.drills.sanitize --output sanitizer.json

Each kernel runs its first config and one drawn from its list. `--device-profile h100` only compiles them.
"""

import argparse
import json
import multiprocessing
import pickle
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from tuner.cuda.driver import call, on_device
from tuner.cuda.launch import load_cubin
from tuner.errors import UnsupportedError
from tuner.graphs.describe import describe
from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import Gather, Ref
from tuner.knob_spaces.platform import Platform
from tuner.program import Binary
from tuner.providers.platform import live_platform
from tuner.providers.registry import Providers, offered

TOOLS = ("memcheck", "racecheck", "synccheck")

_RANDOM_LAYERS = 24
_COPIES = 2  # of a problem's many
_MOST_BYTES = 8 << 20  # racecheck is hundreds of times slower than a plain run
_NORMS = (
    "batch_norm n=5 c=24 h=7 w=9 activation=relu residual=1 parameter_dtype=float32",
    "group_norm n=2 c=40 h=19 w=13 groups=4 activation=silu dtype=bfloat16 statistics=1",
    "instance_norm n=2 c=3 d=6 h=10 w=12 activation=leaky_relu layout=nchw",
    "group_norm n=3 c=15 w=1031 groups=3 dtype=float32 layout=nchw",
)


class Launch(NamedTuple):
    kind: str
    label: str
    binary: Binary
    refs: tuple[Ref, ...]
    buffer_bytes: list[int]


def problems() -> Iterator[AnyProblem]:
    """Those of the kernels' own tests."""
    from tests.problems import problem
    from tests.providers.kernels import depthwises, halos
    from tests.providers.triton import cases

    for table in (cases.CASES, cases.IN_8_BITS, halos.CASES, depthwises.CASES):
        yield from table.values()
    yield from (halos.random_problem(Random(seed)) for seed in range(_RANDOM_LAYERS))
    yield from (problem(words + way) for words in _NORMS for way in ("", " direction=bprop"))


def compiled(platform: Platform, problem: AnyProblem) -> list[Launch]:
    providers, draws, launches = Providers(platform), Random(problem.key), []
    sizes = [tensor.span_bytes for tensor in problem.tensors]
    ours = {
        stage: [*sizes, *each.scratch_bytes]
        for each in offered(problem)
        for stage in each.stages
        if not stage.traits.needs_device and sum(sizes) + sum(each.scratch_bytes) <= _MOST_BYTES
    }
    copies = [stage for stage in ours if isinstance(stage, Gather)]
    kinds = {type(stage): stage for stage in ours if not isinstance(stage, Gather)}
    for stage in (*kinds.values(), *draws.sample(copies, min(_COPIES, len(copies)))):
        listed = providers.space(stage).heuristics
        for config in dict.fromkeys([*listed[:1], *draws.sample(listed, min(1, len(listed)))]):
            try:
                binary = providers.provider_for(stage).compile(stage, config)
            except UnsupportedError:
                continue
            kind = type(stage).__name__
            launches.append(
                Launch(kind, f"{describe(problem)}: {kind} {config}", binary, stage.refs, ours[stage])
            )
    return launches


def launch_all(path: Path) -> None:
    """What the sanitizer watches. Its reports follow the label of the launch that they are about."""
    with on_device(0):
        for each in pickle.loads(path.read_bytes()):
            print(each.label, flush=True)
            kernel = load_cubin(each.binary, len(each.refs), 0)
            sizes = [max(size, 1) for size in (*each.buffer_bytes, kernel.workspace_bytes)]
            blocks = [int(call("cuMemAlloc", size)) for size in sizes]
            for block, size in zip(blocks, sizes, strict=True):
                call("cuMemsetD8", block, 0, size)
            kernel.launch([blocks[ref.buffer] + ref.offset_bytes for ref in each.refs], blocks[-1], 0)
            call("cuCtxSynchronize")
            for block in blocks:
                call("cuMemFree", block)


def sanitized(tool: str, path: Path, limit_s: float) -> dict[str, Any]:
    command = ["timeout", str(limit_s), "compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    child = [sys.executable, "-m", __spec__.name, "--launch", str(path)]
    done = subprocess.run([*command, *child], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    lines = done.stdout.splitlines()
    if done.returncode:
        print(done.stdout, file=sys.stderr)
    launched = sum(not line.startswith("=") for line in lines)
    return {"passed": not done.returncode, "launched": launched, "summary": lines[-1:]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, help="Write the results here too, as JSON.")
    parser.add_argument("--limit", type=float, default=600.0, metavar="SECONDS", help="For each tool.")
    parser.add_argument("--device-profile", metavar="NAME")
    parser.add_argument("--launch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launch:
        launch_all(options.launch)
        return 0
    profile = options.device_profile
    platform = Providers.for_profile(profile).platform if profile else live_platform(0)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        launches = [each for some in pool.map(partial(compiled, platform), problems()) for each in some]
    results: dict[str, Any] = {
        "device": platform.device.name,
        "kernels": Counter(each.kind for each in launches),
    }
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        (path := Path(folder, "launches")).write_bytes(pickle.dumps(launches))
        tools = () if profile else TOOLS
        results |= zip(
            tools, pool.map(partial(sanitized, path=path, limit_s=options.limit), tools), strict=True
        )
    print(text := json.dumps(results, indent=2))
    if options.output:
        options.output.write_text(text + "\n")
    return int(not all(results[tool]["passed"] for tool in tools))


if __name__ == "__main__":
    sys.exit(main())
