"""ResNet-50 as a tuner.Model: against PyTorch in a CUDA graph, under many threads, and from a saved file.

python -m bench.models.resnet50 --output model.json
"""

import argparse
import copy
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tuner

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "resnet50.py"))
resnet50, random_images, relative_error, TOLERANCE = (
    EXAMPLE[n] for n in ("resnet50", "random_images", "relative_error", "TOLERANCE")
)
THREADS, RUNTIMES, ROUNDS, RUNS_PER_ROUND = 8, 4, 11, 20

# It has an empty cache and may not search, so a trial is impossible; the modules show that none was tried.
FIRST_RESULT = """
import time
start = time.perf_counter()
import json, sys, numpy, tuner
model = tuner.Model.load(sys.argv[1] + "/resnet50.model", on_miss="error")
loaded = time.perf_counter()
scores = model.run(numpy.load(sys.argv[1] + "/images.npy"))["scores"]
done = time.perf_counter()
numpy.save(sys.argv[1] + "/scores.npy", scores)
searching = ("optuna", "tuner.tuning.searches", "tuner.measure.gpu_runner", "tuner.providers.kernels")
print(json.dumps({"load_s": loaded - start, "first_result_s": done - start,
                  "search_or_compiler_modules": [name for name in searching if name in sys.modules]}))
"""


def against_pytorch(model, network, batch):
    """Both are timed with CUDA events over the same input, in alternating rounds."""
    import torch

    images = random_images(batch).cuda()
    expected = network(images.float())
    half = copy.deepcopy(network).half().to(memory_format=torch.channels_last)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    torch.backends.cudnn.benchmark = True
    try:
        with torch.cuda.stream(stream):
            for _ in range(3):
                half(images)
        with torch.cuda.graph(graph, stream=stream):
            theirs = half(images)
    finally:
        torch.backends.cudnn.benchmark = False
    ours = torch.empty_like(theirs)
    contenders = {
        "pytorch": graph.replay,
        "tuner": lambda: model.run(images, ours, sync=False, graph_mode=True),
    }
    times_us, host_us = ({name: [] for name in contenders} for _ in range(2))
    with torch.cuda.stream(stream):
        for number in range(ROUNDS + 1):
            for name in sorted(contenders, reverse=number % 2):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                contenders[name]()
                start.record()
                start_s = time.perf_counter()
                for _ in range(RUNS_PER_ROUND):
                    contenders[name]()
                host_us[name].append(1e6 * (time.perf_counter() - start_s) / RUNS_PER_ROUND)
                end.record()
                end.synchronize()
                times_us[name].append(1000 * start.elapsed_time(end) / RUNS_PER_ROUND)
    result = {}
    for name, output in (("pytorch", theirs), ("tuner", ours)):
        rounds = times_us[name][1:]
        result |= {f"{name}_us": statistics.median(rounds), f"{name}_range_us": [min(rounds), max(rounds)]}
        result[f"{name}_host_us"] = statistics.median(host_us[name][1:])  # near the time, it is the limit
        result[f"{name}_error"] = relative_error(output, expected)
    return result | {
        "speedup": result["pytorch_us"] / result["tuner_us"],
        "right": result["tuner_error"] < TOLERANCE,
        "latency_us": model.benchmark(images, 30, graph_mode=True).median_us,
        "latency_without_graph_us": model.benchmark(images, 10).median_us,
    }


def under_threads(model, allocator, network, batch, runs):
    """Each thread has a stream, and each run an input of its own turn and an output spoilt beforehand."""
    import torch

    images = [random_images(batch).cuda() for _ in range(THREADS)]
    alone = torch.stack([model.run(each)["scores"] for each in images])
    error = relative_error(alone.flatten(0, 1), torch.cat([network(each.float()) for each in images]))
    scores = torch.empty((THREADS, -(-runs // THREADS), *alone.shape[1:]), dtype=alone.dtype, device="cuda")
    streams = [torch.cuda.Stream() for _ in range(THREADS)]

    def serve(thread, count):
        for turn in range(count):
            x = images[(thread + turn) % THREADS]
            model.run(x, scores[thread, turn], streams[thread], graph_mode=True)

    def memory_after(count):
        scores.fill_(torch.nan)
        torch.cuda.synchronize()
        list(pool.map(serve, range(THREADS), [count] * THREADS))
        free, total = torch.cuda.mem_get_info()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return {
            "allocations": allocator.allocations,
            "allocator_bytes": allocator.current_bytes,
            "pytorch_bytes": torch.cuda.memory_allocated(),
            "device_bytes": total - free,
            "host_bytes": resident,
        }

    with ThreadPoolExecutor(THREADS) as pool:
        before = memory_after(min(20, scores.shape[1]))
        start = time.perf_counter()
        after = memory_after(scores.shape[1])
        elapsed_s = time.perf_counter() - start
    turns = (torch.arange(THREADS)[:, None] + torch.arange(scores.shape[1])).cuda() % THREADS
    expected = alone[turns].float().flatten(2)
    errors = (scores.float().flatten(2) - expected).norm(dim=2) / expected.norm(dim=2)
    # Not every engine repeats bit for bit. Another input's scores lie far beyond this limit.
    apart = min(relative_error(alone[a], alone[b].float()) for a in range(THREADS) for b in range(a))
    limit = min(TOLERANCE, apart / 4)
    wrong = int((~(errors <= limit)).sum())
    growth = {name: after[name] - before[name] for name in before}
    return {
        "threads": THREADS,
        "runtimes": model.num_runtimes,
        "batch": batch,
        "runs": errors.numel(),
        "wrong": wrong,
        "identical": int((errors == 0).sum()),
        "limit": limit,
        "error_against_pytorch": error,
        "runs_per_s": errors.numel() / elapsed_s,
        "growth": growth,
        "allocator_bytes": after["allocator_bytes"],
        # The device's and the host's totals also move with other processes and Python's heap.
        "right": not (wrong or growth["allocations"] or growth["pytorch_bytes"] > 0) and error < TOLERANCE,
    }


def from_a_file(model, batch):
    import torch

    images = random_images(batch)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet50.model")
        model.save(path)
        np.save(Path(folder, "images.npy"), images.numpy())
        environment = os.environ | {
            "CUDNN_TUNER_CACHE": f"{folder}/cache",
            "CUDNN_TUNER_READ_ONLY_CACHES": "",
        }
        command = [sys.executable, "-c", FIRST_RESULT, folder]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        if done.returncode:
            raise RuntimeError(done.stderr[-2000:])
        found = torch.from_numpy(np.load(Path(folder, "scores.npy"))).cuda()
        error = relative_error(found, model.run(images.cuda())["scores"].float())
        result = json.loads(done.stdout.splitlines()[-1])
        return result | {
            "file_bytes": path.stat().st_size,
            "error_against_original": error,
            "right": error < TOLERANCE and not result["search_or_compiler_modules"],
        }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--batch", type=int, action="append", help="may be repeated; by default 1 and 32")
    parser.add_argument(
        "--budget", type=float, help="seconds for each problem, in place of the default total"
    )
    parser.add_argument("--runs", type=int, default=10_000, help="under threads, at the smallest batch")
    parser.add_argument("--tune-only", action="store_true", help="fill the cache, and measure nothing")
    parser.add_argument("--output", type=Path, help="where to write the results as JSON")
    options = parser.parse_args()
    batches = sorted(set(options.batch or (1, 32)))
    if options.output:
        options.output.parent.mkdir(parents=True, exist_ok=True)
    # Before the search, so that a missing torchvision costs no minutes.
    network = None if options.tune_only else EXAMPLE["random_network"]()

    graph, allocator = resnet50(batches[-1], min_batch=batches[0]), tuner.TrackingAllocator()
    start = time.perf_counter()
    model = tuner.Model(
        graph,
        1 if options.tune_only else RUNTIMES,
        allocator,
        buckets=batches if len(batches) > 1 else None,
        budget=options.budget,
    )
    results = {"budget_s": options.budget, "build_s": time.perf_counter() - start}
    results["winners"] = [
        {"problem": problem, "candidate": str(trial.candidate), "time_us": trial.time_us}
        for problem, trial in model.winners
    ]
    print(
        f"built {len(model.winners)} problems for batches {batches} in {results['build_s']:.1f} s", flush=True
    )
    parts = {}
    if not options.tune_only:
        import torch

        model.set_constants(EXAMPLE["constants_of"](network, graph))
        results |= {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
        results["cudnn"] = torch.backends.cudnn.version()
        parts = {f"batch_{batch}": (against_pytorch, model, network, batch) for batch in batches}
        parts["threads"] = (under_threads, model, allocator, network, batches[0], options.runs)
        parts["saved"] = (from_a_file, model, batches[0])

    def write():
        if options.output:
            options.output.write_text(json.dumps(results, indent=1) + "\n")

    write()
    for name, (measure, *arguments) in parts.items():
        start = time.perf_counter()
        try:
            results[name] = measure(*arguments)
        except Exception:
            results[name] = {"right": False, "failure": traceback.format_exc(limit=-4)}
        print(f"{name} ({time.perf_counter() - start:.1f} s): {json.dumps(results[name])}", flush=True)
        write()  # a later part may take the process down
    return int(not all(results[name]["right"] for name in parts))


if __name__ == "__main__":
    sys.exit(main())
