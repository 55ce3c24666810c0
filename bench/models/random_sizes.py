"""Steps whose shapes change: BERT's inference over random lengths, or ResNet-18's training on random sizes.

    default     ours, with no setting changed but the cache, which starts empty
    pytorch     without `cudnn.benchmark`
    heuristic   ours with `on_miss="heuristic"`
    tuned       ours with every size searched for `--budget` when it first runs; it goes on in default's cache

Each side has a process, and they run one after another. Every step waits for the GPU. Device memory is the
whole GPU's, so nothing else may be using it. The output is written after each side.

    python -m bench.models.random_sizes --model bert --output random_bert.json
    python -m bench.models.random_sizes --model resnet18 --output random_resnet18.json
    python -m bench.models.random_sizes --model bert --sizes 8 --steps 100000 --side default tuned pytorch
    python -m bench.models.random_sizes --model bert --sizes 5000 --steps 5000 --side default pytorch
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice, product
from pathlib import Path
from statistics import median

SIDES = ("default", "pytorch", "heuristic", "tuned")
SAMPLES = 10  # of memory and of speed, over the steps or the time
LAST_ROUNDS = 20  # of all the sizes, which give the speed that a side has reached


def memory_mib(on_gpu):
    import torch

    pages = int(Path("/proc/self/statm").read_text().split()[1])
    free_bytes, total_bytes = torch.cuda.mem_get_info() if on_gpu else (0, 0)
    outside_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved()  # of PyTorch's allocator
    return {"device_mib": outside_bytes >> 20, "host_mib": pages * os.sysconf("SC_PAGESIZE") >> 20}


def shapes(options):
    if options.model == "resnet18":
        sides = range(32, 104) if options.tiny else range(96, 321)
        found = [(options.batch, *size, 3) for size in product(sides, sides)]
    else:
        lengths = range(16, 513)  # the batch changes too only where they are too few
        batches = range(options.batch, options.batch + 1 + options.sizes // len(lengths))
        found = list(product(batches, lengths))
    return random.Random(0).sample(found, options.sizes)


def stepper(side, options):
    import torch

    from bench.models.networks import bert, resnet18

    torch.manual_seed(0)
    device, dtype = options.device, torch.float32 if options.device == "cpu" else torch.bfloat16
    if options.model == "bert":
        model = (bert(64, 1, 100) if options.tiny else bert()).to(device, dtype).eval()
    else:
        model = (resnet18((4, 8)) if options.tiny else resnet18()).to(
            device, memory_format=torch.channels_last
        )
    if side != "pytorch":
        import tuner.torch

        chosen = {
            "heuristic": {"on_miss": "heuristic"},
            "tuned": {"on_miss": "tune", "budget": options.budget},
        }
        total = None if side == "tuned" else options.total_budget
        tuner.configure(cache=options.cache / side.replace("tuned", "default"), total_budget=total)
        tuner.configure(**chosen.get(side, {}))
    if options.compile:
        model = torch.compile(model, backend="inductor" if side == "pytorch" else "cudnn_tuner", dynamic=True)
    elif side != "pytorch":
        tuner.torch.optimize(model)

    def step(shape):
        if options.model == "bert":
            with torch.no_grad():
                return model(torch.randint(100, shape, device=device))[:, 0].float().mean().isfinite().item()
        with torch.autocast(device, dtype, enabled=device != "cpu"):
            loss = model(torch.randn(shape, device=device).permute(0, 3, 1, 2)).float().square().mean()
        loss.backward()
        model.zero_grad()
        return loss.isfinite().item()

    return step


def measure(side, options):
    import torch

    step, on_gpu = stepper(side, options), options.device != "cpu"
    times_s, samples, spent_s, sampled = [], [], 0.0, 0
    for number, shape in enumerate(islice(cycle(shapes(options)), options.steps + 1)):
        began_s = time.perf_counter()
        if not step(shape):
            raise ArithmeticError(f"the result at shape {shape} is not finite")
        times_s.append(time.perf_counter() - began_s)
        spent_s += times_s[-1] * (number >= (options.sizes if side == "tuned" else 1))
        limit_s = options.limit if side == "default" or options.steps <= options.sizes else options.limit / 8
        if SAMPLES * (done := max(number / options.steps, spent_s / limit_s)) >= len(samples) + 1:
            samples.append(
                {"steps": number, "median_step_s": median(times_s[sampled:]), **memory_mib(on_gpu)}
            )
            sampled = number
            print(side, samples[-1], flush=True)
        if done >= 1:
            break
    first_s, *later_s = times_s
    found = {
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "first_step_s": first_s,
        "later_steps": len(later_s),
        "mean_step_s": sum(later_s) / len(later_s),
        "longest_step_s": max(later_s),
        "entries": len(list((options.cache / side.replace("tuned", "default")).rglob("*.entry"))),
        "samples": samples,
    }
    if len(later_s) > 2 * options.sizes:
        last_s = later_s[options.sizes :][-LAST_ROUNDS * options.sizes :]
        found["round_at_the_end_s"] = sum(median(last_s[n :: options.sizes]) for n in range(options.sizes))
    return found


def ratios(results):
    """Of the default side: the targets are at most 1.05, and at least 0.95."""
    ours, theirs, tuned = (results.get(side, {}) for side in ("default", "pytorch", "tuned"))
    found = {}
    if ours and theirs:
        found["time_over_pytorchs"] = ours["mean_step_s"] / theirs["mean_step_s"]
    if "round_at_the_end_s" in ours.keys() & tuned.keys():
        found["share_of_tuned_speed"] = tuned["round_at_the_end_s"] / ours["round_at_the_end_s"]
    return found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=("bert", "resnet18"), default="resnet18")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--sizes", type=int, default=201, help="distinct ones, which take turns")
    parser.add_argument("--steps", type=int, default=200, help="after the first")
    parser.add_argument(
        "--limit",
        type=float,
        default=40,
        help="seconds of a side's later steps; rivals need less if sizes recur",
    )
    parser.add_argument("--side", nargs="+", choices=SIDES, default=SIDES[:2])
    parser.add_argument(
        "--budget", type=float, default=0.5, help="seconds for each problem of the tuned side"
    )
    parser.add_argument("--total-budget", type=float, help="to shorten the default side's first call")
    parser.add_argument("--compile", action="store_true", help="with dynamic shapes, against Inductor")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to see that the code runs")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()

    results = {
        name: getattr(options, name) for name in ("model", "batch", "sizes", "compile", "total_budget")
    }
    with tempfile.TemporaryDirectory() as folder:
        options.cache = Path(folder)
        for side in sorted(options.side, key=SIDES.index):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results[side] = pool.submit(measure, side, options).result()
            print(side, {name: each for name, each in results[side].items() if name != "samples"}, flush=True)
            results |= ratios(results)
            if options.output:
                options.output.write_text(json.dumps(results, indent=1) + "\n")
    print(ratios(results))


if __name__ == "__main__":
    main()
