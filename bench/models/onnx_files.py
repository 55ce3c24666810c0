"""ONNX exports as a float16 tuner.Model, against the same models under torch.compile's reduce-overhead.

resnet50_int8 is quantised by onnxruntime, and its rival is our own float16 model. A line of JSON is printed
and appended to the output for each model and batch. Files that are in the folder are not exported again.

    python -m bench.models.onnx_files --folder onnx --export-only    # needs no GPU
    python -m bench.models.onnx_files --folder onnx --output onnx.jsonl
"""

import argparse
import copy
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import torch

import tuner
from bench.models.cases import vae_decoder, vision
from bench.models.compiled import SAMPLE_MS, write
from bench.models.exports import Bert, export, quantise
from bench.models.torch_models_parts import ROUNDS, attempt
from bench.models.torch_models_sides import kernels, time_ms
from tuner.model.onnx_check import difference, reference_outputs

QUANTISED = "resnet50_int8"
BATCHES = dict.fromkeys(("resnet50", "efficientnet_b0", "convnext_tiny", "vit_b_16", "bert"), (1, 32))
BATCHES |= {"vae_decoder": (1,), QUANTISED: (128,)}
TOKENS = 128
# Of the relative error. An 8-bit value that is near a tie may round to the other step.
TOLERANCE, QUANTISED_TOLERANCE = 0.02, 0.1

FIRST_RESULT = """
import time
start = time.perf_counter()
import json, sys, numpy, tuner
tuner.Model.load(sys.argv[1], on_miss="error").run(dict(numpy.load(sys.argv[2])))
print(json.dumps({"first_result_s": time.perf_counter() - start,
                  "imported": [name for name in ("torch", "onnx", "triton") if name in sys.modules]}))
"""

Inputs = dict[str, torch.Tensor]


def network(name: str, batch: int, tiny: bool) -> tuple[torch.nn.Module, Inputs]:
    """With the same weights in every process, so that they are those of the exported file."""
    torch.manual_seed(0)
    if name == "bert":
        model, lengths = Bert(tiny), torch.randint(TOKENS // 2, TOKENS + 1, (batch, 1))
        mask = (torch.arange(TOKENS) < lengths).long()
        return model.eval(), {"ids": torch.randint(30_000, (batch, TOKENS)), "mask": mask}
    model, x = vae_decoder(tiny) if name == "vae_decoder" else vision(name.removesuffix("_int8"), tiny)
    if name == "efficientnet_b0":  # with made-up statistics its scores are near 1e-16, which float16 loses
        torch.optim.swa_utils.update_bn([x[:8]], model)
    return model.eval(), {"x": torch.randn(batch, *x.shape[1:])}


def on_host(inputs: Inputs, count: int | None = None) -> dict[str, np.ndarray]:
    return {name: x[:count].cpu().numpy() for name, x in inputs.items()}


def exported(name: str, options: argparse.Namespace) -> Path:
    path = options.folder / f"{name}{'_tiny' * options.tiny}.onnx"
    if path.exists():
        return path
    model, inputs = network(name, 2, options.tiny)
    if name == QUANTISED:
        return quantise(exported("resnet50", options), on_host(inputs), path)
    return export(model, inputs, path, options.dynamo)


def compiled(model: torch.nn.Module, inputs: Inputs) -> Callable[[], torch.Tensor]:
    """Its images are float16 and channels-last already, where ours are converted in each run."""
    torch.compiler.reset()
    half = copy.deepcopy(model).to(torch.float16, memory_format=torch.channels_last)
    call = torch.compile(half, mode="reduce-overhead", dynamic=False)
    given = [
        x.to(torch.float16, memory_format=torch.channels_last) if x.is_floating_point() else x
        for x in inputs.values()
    ]

    def step() -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return call(*given)

    return step


def served(model: tuner.Model, inputs: Inputs) -> Callable[[], torch.Tensor]:
    y = model.run(inputs)["y"]
    return lambda: model.run(inputs, y, sync=False, graph_mode=True)["y"]


def first_result(model: tuner.Model, inputs: Inputs, folder: Path) -> dict[str, Any]:
    saved, arrays = folder / "saved.model", folder / "inputs.npz"
    model.save(saved)
    np.savez(arrays, **on_host(inputs))
    command = [sys.executable, "-c", FIRST_RESULT, saved, arrays]
    return json.loads(subprocess.check_output(command, timeout=120))


@torch.no_grad()
def measure(name: str, batch: int, options: argparse.Namespace) -> dict[str, Any]:
    path, (model, inputs) = exported(name, options), network(name, batch, options.tiny)
    model, inputs = model.cuda(), {key: x.cuda() for key, x in inputs.items()}
    with ExitStack() as opened:

        def built(file: Path) -> tuner.Model:
            return opened.enter_context(tuner.Model.from_onnx(file, dtype="float16", batch=batch))

        began_s = time.perf_counter()
        ours = built(path)
        found: dict[str, Any] = {"build_s": time.perf_counter() - began_s, "notes": ours.summary().notes}
        sides = {"ours": served(ours, inputs)}
        if name == QUANTISED:
            expected = reference_outputs(path, on_host(inputs, 4))[0]
            sides["rival"] = served(built(exported("resnet50", options)), inputs)
        else:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                expected = model(*inputs.values()).cpu().numpy()
            sides["rival"] = compiled(model, inputs)
        for side, work in sides.items():
            time_ms(work, 5)
            found[f"{side}_error"] = difference(work()[: len(expected)].cpu().numpy(), expected).relative
        repeats = max(2, int(SAMPLE_MS / time_ms(sides["ours"], 5)))
        orders = (random.sample(list(sides), len(sides)) for _ in range(ROUNDS))
        rounds = [{side: time_ms(sides[side], repeats) for side in order} for order in orders]
        times_ms = {side: median(each[side] for each in rounds) for side in sides}
        found |= {"ms": times_ms, "speedup": times_ms["rival"] / times_ms["ours"]}
        found |= {"items_per_s": 1e3 * batch / times_ms["ours"], "layers": str(ours.summary()).splitlines()}
        if options.profile:
            found["kernels"] = attempt(lambda: {side: kernels(work) for side, work in sides.items()})
        found["right"] = found["ours_error"] <= (QUANTISED_TOLERANCE if name == QUANTISED else TOLERANCE)
        return found | (first_result(ours, inputs, options.folder) if batch == 1 else {})


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--folder", type=Path, required=True, help="where the ONNX files are kept")
    parser.add_argument("--model", nargs="+", choices=BATCHES, default=list(BATCHES))
    parser.add_argument("--batch", nargs="+", type=int, help="in place of each model's own")
    parser.add_argument("--total-budget", type=float, help="seconds of tuning for each model and batch")
    parser.add_argument("--dynamo", action=argparse.BooleanOptionalAction, default=True, help="the exporter")
    parser.add_argument("--export-only", action="store_true")
    parser.add_argument("--profile", action="store_true", help="add each side's longest kernels")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to see that the code runs")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.model:
        exported(name, options)
    if options.export_only:
        return 0
    tuner.configure(total_budget=options.total_budget)
    torch.backends.cudnn.benchmark = True
    write(options, device=torch.cuda.get_device_name(), torch=str(torch.__version__))
    speedups, failed = [], []
    for name in options.model:
        for batch in options.batch or BATCHES[name]:
            found = attempt(lambda name=name, batch=batch: measure(name, batch, options))
            write(options, model=name, batch=batch, **found)
            if not found.get("right"):
                failed.append((name, batch))
            elif name != QUANTISED:
                speedups.append(found["speedup"])
    mean = geometric_mean(speedups) if speedups else None
    write(options, geometric_mean=mean, least=min(speedups, default=None), failed=failed)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
