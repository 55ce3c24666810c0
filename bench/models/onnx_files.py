"""ONNX exports as a float16 tuner.Model, against the same models under torch.compile's reduce-overhead.

resnet50_int8 is quantised by onnxruntime, and its rival is our own float16 model. A line of JSON is printed
and appended to the output for each model and batch. Files that are in the folder are not exported again.
With `--jobs`, so many rivals compile at once and stay on the GPU. Our models are then built and timed one by
one, with the host and the GPU to themselves.

    python -m bench.models.onnx_files --folder onnx --export-only    # needs no GPU
    python -m bench.models.onnx_files --folder onnx --output onnx.jsonl
"""

import argparse
import copy
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch

import tuner
from bench.models.cases import vae_decoder, vision
from bench.models.compiled import SAMPLE_MS
from bench.models.exclusive import Exclusive
from bench.models.exports import Bert, export, quantise
from bench.models.processes import Remote, ask_all, groups, remotes
from bench.models.torch_models_parts import attempt, in_turns, write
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


class Contest:
    """One model at one batch and its rival, in a process of their own."""

    def __init__(self, name: str, batch: int, options: argparse.Namespace, lock: Path) -> None:
        tuner.configure(total_budget=options.total_budget)
        torch.backends.cudnn.benchmark = True
        torch.set_grad_enabled(False)
        self._name, self._batch, self._options, self._gpu = name, batch, options, Exclusive(lock)
        model, inputs = network(name, batch, options.tiny)
        self._model, self._inputs = model.cuda(), {key: x.cuda() for key, x in inputs.items()}

    def _built(self, name: str) -> tuner.Model:
        return tuner.Model.from_onnx(exported(name, self._options), dtype="float16", batch=self._batch)

    def _expected(self) -> np.ndarray:
        if self._name == QUANTISED:
            return reference_outputs(exported(self._name, self._options), on_host(self._inputs, 4))[0]
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return self._model(*self._inputs.values()).cpu().numpy()

    def compile_rival(self) -> None:
        if self._name != QUANTISED:
            self._rival = compiled(self._model, self._inputs)
            with self._gpu.while_compiling():
                self._rival()

    def time(self) -> dict[str, Any]:
        began_s = time.perf_counter()
        ours = self._built(self._name)
        found: dict[str, Any] = {"build_s": time.perf_counter() - began_s}
        if self._name == QUANTISED:
            self._rival = served(self._built("resnet50"), self._inputs)
        sides = {"ours": served(ours, self._inputs), "rival": self._rival}
        expected, summary = self._expected(), ours.summary()
        found["notes"] = summary.notes
        for side, work in sides.items():
            time_ms(work, 5)
            found[f"{side}_error"] = difference(work()[: len(expected)].cpu().numpy(), expected).relative
        repeats = max(2, int(SAMPLE_MS / time_ms(sides["ours"], 5)))
        _, times_ms = in_turns({side: partial(time_ms, work, repeats) for side, work in sides.items()})
        found |= {"ms": times_ms, "speedup": times_ms["rival"] / times_ms["ours"]}
        found |= {"items_per_s": 1e3 * self._batch / times_ms["ours"], "layers": str(summary).splitlines()}
        if self._options.profile:
            found["kernels"] = attempt(lambda: {side: kernels(work) for side, work in sides.items()})
        tolerance = QUANTISED_TOLERANCE if self._name == QUANTISED else TOLERANCE
        found["right"] = bool(found["ours_error"] <= tolerance)
        if self._batch == 1:
            found |= attempt(lambda: first_result(ours, self._inputs, self._options.folder))
        write(self._options, model=self._name, batch=self._batch, **found)
        return found


def export_all(options: argparse.Namespace) -> None:
    """The quantised file comes last, as it is made from another."""
    sources = dict.fromkeys(name.removesuffix("_int8") for name in options.model)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for names in (sources, options.model):
            list(pool.map(partial(exported, options=options), names))


def measure(cases: Sequence[tuple[str, int]], options: argparse.Namespace, lock: Path) -> dict[Any, Any]:
    with remotes([partial(Contest, *case, options, lock) for case in cases]) as started:
        team: dict[Hashable, Remote] = dict(zip(cases, started, strict=True))
        ready = ask_all(team, "compile_rival", jobs=options.jobs, limit_s=options.limit)
        return ask_all({case: team[case] for case in ready}, "time", limit_s=options.limit)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--folder", type=Path, required=True, help="where the ONNX files are kept")
    parser.add_argument("--model", nargs="+", choices=BATCHES, default=list(BATCHES))
    parser.add_argument("--batch", nargs="+", type=int, help="in place of each model's own")
    parser.add_argument("--total-budget", type=float, help="seconds of tuning for each model and batch")
    parser.add_argument("--dynamo", action=argparse.BooleanOptionalAction, default=True, help="the exporter")
    parser.add_argument("--jobs", type=int, default=1, help="rivals that compile at a time")
    parser.add_argument("--limit", type=float, help="seconds after which a model's process is ended")
    parser.add_argument("--export-only", action="store_true")
    parser.add_argument("--profile", action="store_true", help="add each side's longest kernels")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to see that the code runs")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    export_all(options)
    if options.export_only:
        return 0
    write(options, device=torch.cuda.get_device_name(), torch=str(torch.__version__))
    cases = [(name, batch) for name in options.model for batch in options.batch or BATCHES[name]]
    right = {}
    with tempfile.TemporaryDirectory() as folder:
        for group in groups(cases, options.jobs):
            found = measure(group, options, Path(folder, "gpu.lock"))
            right |= {
                case: each["speedup"] for case, each in found.items() if each["right"] and "error" not in each
            }
    speedups = [speedup for (name, _), speedup in right.items() if name != QUANTISED]
    failed = [case for case in cases if case not in right]
    mean = geometric_mean(speedups) if speedups else None
    write(options, geometric_mean=mean, least=min(speedups, default=None), failed=failed)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
