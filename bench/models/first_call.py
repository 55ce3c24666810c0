"""A compiled model's first call from empty caches, and its speed afterwards.

    inductor   the default backend
    default    ours, with no setting changed but the cache
    tuned      ours with `--budget` for every problem. With `--tuned-cache` a later run need not search again

Each side has a process and empty caches, but `tuned`, whose wait does not count, has what was compiled for
`default`. They make their first calls one after another, and are then timed in turns. A line of JSON is
printed and appended to the output for each first call, and for each model's times.

    python -m bench.models.first_call --model resnet50 --output first_call.jsonl
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from bench.models.processes import compile_into, remotes
from bench.models.torch_models_parts import in_turns, write
from bench.models.torch_models_sides import time_ms

MODELS = ("efficientnet_b0", "resnet50", "vae_decoder")
SIDES = ("inductor", "default", "tuned")
SAMPLE_STEPS = 20


class Side:
    def __init__(self, name: str, side: str, folder: Path, options: argparse.Namespace) -> None:
        backend = "inductor" if side == "inductor" else "cudnn_tuner"
        compile_into(folder / backend)
        import torch

        import tuner
        from bench.models.cases import CASES, build
        from bench.models.compiled import Step

        tuner.configure(cache=folder / side)
        if side == "tuned":
            tuner.configure(cache=options.tuned_cache or folder / side, budget=options.budget)
        model, x = build(CASES[name], options.device, options.tiny)
        self._step = Step(model, x, CASES[name], backend=backend, mode="reduce-overhead")
        self._device = torch.cuda.get_device_name(options.device) if x.is_cuda else options.device

    def first_call(self) -> dict[str, Any]:
        began_s = time.perf_counter()
        self._step().sum().item()
        first_call_s = time.perf_counter() - began_s
        time_ms(self._step, 8)
        return {"device": self._device, "first_call_s": first_call_s}

    def time_ms(self) -> float:
        return time_ms(self._step, SAMPLE_STEPS)


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    """The targets are at most 30 s extra, and at most 1.03 times the tuned time."""
    sides, waits_s = sorted(set(options.side), key=SIDES.index), {}
    with remotes([partial(Side, name, side, folder, options) for side in sides]) as started:
        team = dict(zip(sides, started, strict=True))
        for side, remote in team.items():
            found = remote.ask("first_call", limit_s=options.limit)
            waits_s[side] = found["first_call_s"]
            write(options, model=name, side=side, **found)
        _, times_ms = in_turns({side: partial(remote.ask, "time_ms") for side, remote in team.items()})
    found = {"ms": times_ms}
    if {"default", "inductor"} <= team.keys():
        found["extra_first_call_s"] = waits_s["default"] - waits_s["inductor"]
    if {"default", "tuned"} <= team.keys():
        found["time_over_tuned"] = times_ms["default"] / times_ms["tuned"]
    write(options, model=name, **found)


def main() -> None:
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
    for name in options.model:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            measure(name, Path(folder), options)


if __name__ == "__main__":
    main()
