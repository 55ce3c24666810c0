"""Steps whose shapes change: BERT's inference over random lengths, or ResNet-18's training on random sizes.

    default     ours, with no setting changed but the cache, which starts empty
    pytorch     without `cudnn.benchmark`
    heuristic   ours with `on_miss="heuristic"`
    tuned       ours with a first call for every size, each with a total of `--tuned-total`

Each side has a process and empty caches. They take turns, a few steps at a time, as the host's speed drifts.
Where sizes recur, the default side first runs alone for `--limit`, and the turns then show the speed that it
has reached, by each size's median. Its pauses are taken from its time alone, as it would count the others'
turns as its own run. Every step waits for the GPU. Device memory is the whole GPU's, so run one side for it.

    python -m bench.models.random_sizes --model bert --output random_bert.json
    python -m bench.models.random_sizes --model resnet18 --output random_resnet18.json
    python -m bench.models.random_sizes --model bert --sizes 8 --side default tuned pytorch
    python -m bench.models.random_sizes --model bert --sizes 5000 --steps 5000 --side default pytorch
"""

import argparse
import json
import os
import random
import tempfile
import time
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from statistics import fmean, median
from typing import Any

from bench.models.processes import Remote, compile_into, remotes

SIDES = ("default", "pytorch", "heuristic", "tuned")
SAMPLES = 10  # of memory and of speed
TURN_STEPS = 5
PAUSE_S = 0.02  # beyond a size's median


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

        chosen = {"heuristic": {"on_miss": "heuristic"}, "tuned": {"on_miss": "tune"}}
        total = options.tuned_total if side == "tuned" else options.total_budget
        tuner.configure(cache=options.cache / side / "plans", total_budget=total)
        tuner.configure(**chosen.get(side, {}))
    if options.compile:
        model = torch.compile(model, backend="inductor" if side == "pytorch" else "cudnn_tuner", dynamic=True)
    elif side != "pytorch":
        tuner.torch.optimize(model)
    untuned = set(shapes(options)[1:] if side == "tuned" and not options.compile else ())

    def step(shape):
        if shape in untuned:
            untuned.remove(shape)
            tuner.torch.optimize(model)
        if options.model == "bert":
            with torch.no_grad():
                return model(torch.randint(100, shape, device=device))[:, 0].float().mean().isfinite().item()
        with torch.autocast(device, dtype, enabled=device != "cpu"):
            loss = model(torch.randn(shape, device=device).permute(0, 3, 1, 2)).float().square().mean()
        loss.backward()
        model.zero_grad()
        return loss.isfinite().item()

    return step


class Side:
    def __init__(self, side: str, options: argparse.Namespace) -> None:
        compile_into(options.cache / side)
        self._step, self._shapes = stepper(side, options), cycle(shapes(options))
        self._options, self._plans = options, options.cache / side / "plans"

    def run(self, count: int) -> list[float]:
        """The seconds of each of its next steps."""
        times_s = []
        for shape in islice(self._shapes, count):
            began_s = time.perf_counter()
            if not self._step(shape):
                raise ArithmeticError(f"the result at shape {shape} is not finite")
            times_s.append(time.perf_counter() - began_s)
        return times_s

    def run_rounds(self, seconds: float) -> list[float]:
        """Of all the sizes, so that the sides stay at the same one."""
        times_s, until_s = [], time.perf_counter() + seconds
        while time.perf_counter() < until_s:
            times_s += self.run(self._options.sizes)
        return times_s

    def state(self) -> dict[str, Any]:
        entries = len(list(self._plans.rglob("*.entry")))
        return {"entries": entries, **memory_mib(self._options.device != "cpu")}

    def device(self) -> str:
        import torch

        return torch.cuda.get_device_name() if self._options.device != "cpu" else "cpu"


def medians_s(times_s: list[float], sizes: int) -> list[float]:
    return [median(times_s[first::sizes]) for first in range(min(sizes, len(times_s)))]


def pauses_share(times_s: list[float], sizes: int) -> float:
    extras_s = (each - usual for each, usual in zip(times_s, cycle(medians_s(times_s, sizes))))
    return sum(each for each in extras_s if each > PAUSE_S) / sum(times_s)


def warmed(side: str, remote: Remote, options: argparse.Namespace) -> dict[str, Any]:
    """All that comes before the turns."""
    found = {"device": remote.ask("device"), "first_step_s": remote.ask("run", 1)[0]}
    if options.steps > options.sizes:
        # Others need only meet every size, and settle their replays and trials.
        remote.ask("run", options.sizes)
        times_s = remote.ask("run_rounds", options.limit * {"default": 1, "tuned": 0.2}.get(side, 0.05))
        found["alone"] = {"steps": len(times_s), "seconds": sum(times_s), "longest_step_s": max(times_s)}
        found["alone"]["pauses_share"] = pauses_share(times_s, options.sizes)
    return found


def in_turns(team: dict[str, Remote], options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    times_s: dict[str, list[float]] = {side: [] for side in team}
    samples: dict[str, list[dict[str, Any]]] = {side: [] for side in team}
    for start in range(0, options.steps, TURN_STEPS):
        done = min(start + TURN_STEPS, options.steps)
        for side in random.sample(list(team), len(team)):
            times_s[side] += team[side].ask("run", done - start)
            if SAMPLES * done // options.steps > SAMPLES * start // options.steps:
                since = samples[side][-1]["steps"] if samples[side] else 0
                sample = {"steps": done, "median_step_s": median(times_s[side][since:])}
                samples[side].append(sample | team[side].ask("state"))
                print(side, samples[side][-1], flush=True)
    return {
        side: {
            "mean_step_s": fmean(own),
            "usual_step_s": fmean(medians_s(own, options.sizes)),
            "longest_step_s": max(own),
            "samples": samples[side],
        }
        for side, own in times_s.items()
    }


def ratios(results):
    """Of the default side: the targets are at most 1.05, and at least 0.95.

    Where no size recurs, the usual step is the mean one.
    """
    ours, theirs, tuned = (results.get(side, {}) for side in ("default", "pytorch", "tuned"))
    found = {}
    if ours and theirs:
        found["time_over_pytorchs"] = ours["usual_step_s"] / theirs["usual_step_s"]
    if ours and tuned:
        found["share_of_tuned_speed"] = tuned["usual_step_s"] / ours["usual_step_s"]
    return found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=("bert", "resnet18"), default="resnet18")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--sizes", type=int, default=201, help="distinct ones, which take turns")
    parser.add_argument("--steps", type=int, default=200, help="that are taken in turns")
    parser.add_argument(
        "--limit",
        type=float,
        default=40,
        help="seconds that the default side has to tune, if sizes recur",
    )
    parser.add_argument("--side", nargs="+", choices=SIDES, default=SIDES[:2])
    parser.add_argument("--tuned-total", type=float, help="seconds for each size of the tuned side")
    parser.add_argument("--total-budget", type=float, help="to shorten the default side's first call")
    parser.add_argument("--compile", action="store_true", help="with dynamic shapes, against Inductor")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to see that the code runs")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()

    conditions = ("model", "batch", "sizes", "compile", "total_budget", "tuned_total")
    results = {name: getattr(options, name) for name in conditions}
    # The default side comes last, or its searches would go on while the others start.
    sides = sorted(set(options.side), key=SIDES.index, reverse=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options.cache = Path(folder)
        with remotes([partial(Side, side, options) for side in sides]) as started:
            team = dict(zip(sides, started, strict=True))
            before = {side: warmed(side, remote, options) for side, remote in team.items()}
            results |= {side: before[side] | found for side, found in in_turns(team, options).items()}
    for side in sides:
        print(side, {name: each for name, each in results[side].items() if name != "samples"})
    if options.output:
        options.output.write_text(json.dumps(results | ratios(results), indent=1) + "\n")
    print(ratios(results))


if __name__ == "__main__":
    main()
