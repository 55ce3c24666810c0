"""Eager training against PyTorch with `cudnn.benchmark=True`: torchvision's models, channels-last.

    training           an autocast SGD step through `optimize` and in eager code, without and with CUDA graphs
    first-step         the eager step as the first of a new process, from when the model is on the GPU

Timings need a warm cache and the GPU to themselves. `--prepare` runs may share it with each other.

    python -m bench.models.torch_models --part training --model resnet50 --prepare --shard 1/3
    python -m bench.models.torch_models --output torch.json
    python -m bench.models.torch_models --merge a.json b.json --output torch.json
"""

import argparse
import json
import time
from pathlib import Path

from bench.models.torch_models_parts import DETAILS, attempt, first_step, training

MODELS = {
    "training": ("resnet50", "convnext_tiny"),
    "first-step": ("resnet50",),
}


def setup(options):
    import torch

    versions = {"torch": str(torch.__version__), "cudnn": torch.backends.cudnn.version()}
    chosen = {"dtype": options.dtype, "batch": options.batch, "budget_s": options.budget}
    return {"device": torch.cuda.get_device_name(), **versions, **chosen}


def brief(value):
    if isinstance(value, dict):
        return {key: brief(each) for key, each in value.items() if key not in DETAILS}
    if isinstance(value, list):
        return list(map(brief, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value


def save(results, path):
    if path:
        path.write_text(json.dumps(results, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--part", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--model", nargs="+", help="torchvision's names; by default each part's own")
    parser.add_argument(
        "--budget", type=float, help="seconds for each problem, in place of the default total"
    )
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--prepare", action="store_true", help="only tune and compile into the caches")
    parser.add_argument("--shard", default="1/1", help="I/N: prepare one share of a training step's problems")
    parser.add_argument(
        "--profile", action="store_true", help="add each side's longest kernels and host calls"
    )
    parser.add_argument("--merge", nargs="+", type=Path, help="combine these results and measure nothing")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()

    results, failed = {}, False
    for path in options.merge or ():
        for part, values in json.loads(path.read_text()).items():
            if isinstance(values, dict):
                results.setdefault(part, {}).update(values)
    for part in () if options.merge else options.part:
        measure = {"training": training, "first-step": first_step}[part]
        for name in options.model or MODELS[part]:
            began_s = time.perf_counter()
            result = attempt(lambda measure=measure, name=name: measure(name, options))
            failed |= "error" in result or "error" in result.get("cuda_graphs", ())
            results.setdefault(part, {})[name] = result
            print(f"{part} {name} ({time.perf_counter() - began_s:.0f} s): {brief(result)}", flush=True)
            save(results, options.output)
    if not options.merge:
        results["setup"] = attempt(lambda: setup(options))
    save(results, options.output)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
