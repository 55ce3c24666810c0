"""A compiled model's first call from empty caches, and its speed afterwards.

    inductor   the default backend
    default    ours, with no setting changed but the cache
    tuned      ours with `--budget` for every problem. With `--tuned-cache` a later run need not search again

Each side has a process and empty caches, but `tuned`, whose wait does not count, has what Inductor and Triton
compiled for `default`. A line of JSON is printed and appended to the output for each side. The comparison
takes in the sides that the output already holds, so they may be run one at a time.

    python -m bench.models.first_call --model resnet50 --side inductor default --output first_call.jsonl
    python -m bench.models.first_call --model resnet50 --side tuned --output first_call.jsonl
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from statistics import median

MODELS = ("efficientnet_b0", "resnet50", "vae_decoder")
SIDES = ("inductor", "default", "tuned")


def measure(name, side, folder, options, results):
    backend = "inductor" if side == "inductor" else "cudnn_tuner"
    caches = f"{folder}/{backend}"
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor", TRITON_CACHE_DIR=f"{caches}/triton")
    import torch

    import tuner
    from bench.models.cases import CASES, build
    from bench.models.compiled import Step
    from bench.models.torch_models_sides import time_ms

    tuner.configure(cache=f"{caches}/{side}")
    if side == "tuned":
        tuner.configure(cache=options.tuned_cache or f"{caches}/{side}", budget=options.budget)
    model, x = build(CASES[name], options.device, options.tiny)
    step = Step(model, x, CASES[name], backend=backend, mode="reduce-overhead")
    began_s = time.perf_counter()
    step().sum().item()
    first_call_s = time.perf_counter() - began_s
    time_ms(step, 8)
    device = torch.cuda.get_device_name(options.device) if x.is_cuda else options.device
    step_ms = median(time_ms(step, 10) for _ in range(15))
    results.put({"device": device, "first_call_s": first_call_s, "ms": step_ms})


def compared(name, lines):
    """The targets are at most 30 s, and at most 1.03."""
    sides = {line["side"]: line for line in lines if line["model"] == name and "ms" in line}
    found = {}
    if {"default", "inductor"} <= sides.keys():
        found["extra_first_call_s"] = sides["default"]["first_call_s"] - sides["inductor"]["first_call_s"]
    if {"default", "tuned"} <= sides.keys():
        found["time_over_tuned"] = sides["default"]["ms"] / sides["tuned"]["ms"]
    return found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", nargs="+", default=MODELS, help="of bench.models.compiled")
    parser.add_argument("--side", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--budget", type=float, default=2.0)
    parser.add_argument("--tuned-cache", type=Path)
    parser.add_argument("--limit", type=float, default=240, help="seconds after which a side is ended")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to see that the code runs")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()

    earlier = options.output.read_text() if options.output and options.output.exists() else ""
    lines, failed = list(map(json.loads, earlier.splitlines())), False
    context = multiprocessing.get_context("spawn")
    for name in options.model:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for side in sorted(options.side, key=SIDES.index):
                results = context.SimpleQueue()
                process = context.Process(target=measure, args=(name, side, folder, options, results))
                process.start()
                process.join(options.limit)
                process.kill()
                failed |= results.empty()
                line = {"model": name, "side": side, **({} if results.empty() else results.get())}
                lines.append(line)
                line |= compared(name, lines)
                print(json.dumps(line), flush=True)
                if options.output:
                    with options.output.open("a") as file:
                        print(json.dumps(line), file=file)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
