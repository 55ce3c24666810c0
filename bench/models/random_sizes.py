"""Training on images of a new size at every step: the time of a step, and what memory does.

Ours is `optimize` with `on_miss="heuristic"` and an empty cache. Each side has a process, and they run one
after another. Device memory is the whole GPU's, so nothing else may be using it.

    python -m bench.models.random_sizes --output random_sizes.json
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

SIDES = ("tuned", "baseline_without_benchmark", "baseline")  # the last searches for seconds at every step
SMALLEST, LARGEST = 96, 320
SAMPLE_EVERY = 20


def memory_mib():
    import torch

    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "device_mib": (total_bytes - free_bytes) >> 20,
        "host_mib": pages * os.sysconf("SC_PAGESIZE") >> 20,
    }


def train(side, steps, options):
    import torch
    import torchvision

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = side == "baseline"
    model = torchvision.models.get_model(options.model).to("cuda", memory_format=torch.channels_last)
    sides = range(SMALLEST, LARGEST + 1)
    sizes = random.Random(0).sample([(height, width) for height in sides for width in sides], steps)
    times_s, memory = [], []
    with tempfile.TemporaryDirectory() as cache:
        if side == "tuned":
            import tuner.torch

            tuner.configure(cache=cache, on_miss="heuristic")
            tuner.torch.optimize(model)
        for number, size in enumerate(sizes, 1):
            x = torch.randn(options.batch, *size, 3, device="cuda").permute(0, 3, 1, 2)
            began_s = time.perf_counter()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(x).float().square().mean()
            loss.backward()
            model.zero_grad()
            if not loss.isfinite().item():
                raise ArithmeticError(f"the loss at size {size} is {loss.item()}")
            times_s.append(time.perf_counter() - began_s)
            if not number % SAMPLE_EVERY:
                del x, loss
                memory.append({"steps": number, **memory_mib()})
                print(side, memory[-1], f"{median(times_s[-SAMPLE_EVERY:]):.3f} s a step", flush=True)
    first_s, *later_s = times_s
    return {
        "device": torch.cuda.get_device_name(),
        "steps": steps,
        "first_step_s": first_s,
        "median_step_s": median(later_s),
        "longest_later_step_s": max(later_s),
        "memory": memory,
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="resnet18", help="torchvision's name")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=240, help="for our side")
    parser.add_argument("--baseline-steps", type=int, default=20, help="for PyTorch's sides")
    parser.add_argument("--side", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()

    results = {"model": options.model, "batch": options.batch}
    for side in options.side:
        steps = options.steps if side == "tuned" else options.baseline_steps
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[side] = pool.submit(train, side, steps, options).result()
        print(side, {name: value for name, value in results[side].items() if name != "memory"}, flush=True)
        if options.output:
            options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
