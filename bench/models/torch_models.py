"""Whole torchvision models against PyTorch with `cudnn.benchmark=True`: channels-last, random weights.

    inference          torch.compile with our backend and with the default one, CUDA graphs on both sides
    plain-inference    the same in torch.compile's default mode, which has no CUDA graphs, and with
                       our option `ignore_host_time` as a third side
    training           an autocast SGD step through `optimize` and in eager code, without and with CUDA graphs
    compiled-training  that step through the two backends, with CUDA graphs around all but the optimizer
    first-step         the eager step as the first of a new process, from when the model is on the GPU

Timings need a warm cache and the GPU to themselves. `--prepare` runs may share it with each other.

    python -m bench.models.torch_models --part inference --model resnet50 --prepare --side tuned
    python -m bench.models.torch_models --part training --model resnet50 --prepare --shard 1/3
    python -m bench.models.torch_models --part inference training first-step --output torch.json
    python -m bench.models.torch_models --merge a.json b.json --output torch.json
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from bench.models.torch_models_parts import attempt, compiled_training, first_step, inference, training

MODELS = {
    "inference": ("resnet50", "convnext_tiny", "vit_b_16"),
    "plain-inference": ("resnet50", "convnext_tiny", "vit_b_16"),
    "compiled-training": ("resnet50", "convnext_tiny"),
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
        return {key: brief(each) for key, each in value.items() if key not in ("layers", "kernels")}
    if isinstance(value, list):
        return list(map(brief, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value


def save(results, path):
    speedups = [results.get("inference", {}).get(name, {}).get("speedup") for name in MODELS["inference"]]
    if all(speedups):
        results["inference_geometric_mean"] = geometric_mean(speedups)
    if path:
        path.write_text(json.dumps(results, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--part", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--model", nargs="+", help="torchvision's names; by default each part's own")
    parser.add_argument(
        "--budget", type=float, default=2.0, help="seconds for each problem that is not cached"
    )
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--prepare", action="store_true", help="only tune and compile into the caches")
    parser.add_argument("--side", choices=("tuned", "baseline"), help="prepare one side of a compiled part")
    parser.add_argument("--shard", default="1/1", help="I/N: prepare one share of a training step's problems")
    parser.add_argument("--profile", action="store_true", help="add each side's longest kernels")
    parser.add_argument("--merge", nargs="+", type=Path, help="combine these results and measure nothing")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()

    results, failed = {}, False
    for path in options.merge or ():
        for part, values in json.loads(path.read_text()).items():
            if isinstance(values, dict):
                results.setdefault(part, {}).update(values)
    for part in () if options.merge else options.part:
        measure = {
            "inference": inference,
            "plain-inference": partial(inference, mode=None),
            "training": training,
            "compiled-training": compiled_training,
            "first-step": first_step,
        }[part]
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
    if "inference_geometric_mean" in results:
        print(f"inference, geometric mean: {results['inference_geometric_mean']:.3f}x")
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
