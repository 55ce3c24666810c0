"""One side of a comparison: its model, what is read off it, and the process that trains it."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial

from bench.models.processes import remotes

# Whether a side goes through `optimize`, and whether it has `cudnn.benchmark` on.
SIDES = {
    "tuned": (True, False),
    "baseline": (False, True),
    "baseline_again": (False, True),  # a control: how far two equal processes differ
    "tuned_beside_a_thread": (True, False),
    "tuned_beside_a_thread_with_replays": (True, False),  # with CUDNN_TUNER_REPLAY=always
    "tuned_with_benchmark": (True, True),
    "baseline_without_benchmark": (False, False),
}


def build(name, options):
    import torch

    from bench.models.cases import vision

    torch.manual_seed(0)
    with torch.device("cuda"):
        model, x = vision(name, tiny=False, batch=options.batch)
    return model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)


def time_ms(work, repeats):
    import torch

    wait = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize
    work()
    wait()
    began_s = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return 1e3 * (time.perf_counter() - began_s) / repeats


def layers(model):
    import msgspec

    import tuner.torch

    rows = tuner.torch.summary(model)
    distinct = {(row.direction, row.problem, row.runs): msgspec.to_builtins(row) for row in rows}
    return {"runs": Counter(row.runs for row in rows), "layers": list(distinct.values())}


def kernels(work):
    """The microseconds and launches of the kernels that take the longest."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    return [(round(event.device_time_total), event.count, event.key[:100]) for event in events[:80]]


def host_calls(work: Callable[[], object], repeats: int = 5) -> list[tuple[int, int, str]]:
    """The same for the host's calls, each without those that it makes. The profiler slows them all."""
    import torch

    with torch.profiler.profile() as profile:
        time_ms(work, repeats - 1)
    events = sorted(profile.key_averages(), key=lambda event: -event.self_cpu_time_total)
    return [(round(e.self_cpu_time_total / repeats), e.count // repeats, e.key[:100]) for e in events[:30]]


class Trainer:
    """One side's model. Each has a process, since PyTorch keeps the first kernel it picks for a shape."""

    def __init__(self, name, side, options):
        import torch

        self.tuned, torch.backends.cudnn.benchmark = SIDES[side]
        if side.endswith("with_replays"):
            os.environ["CUDNN_TUNER_REPLAY"] = "always"
        if "beside_a_thread" in side:
            threading.Thread(target=threading.main_thread().join).start()
        self.options = options
        self.model, self.x = build(name, options)
        self.labels = torch.arange(options.batch, device="cuda") % 1000
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4, momentum=0.9)
        self.work = self.step
        torch.cuda.synchronize()

    def step(self):
        import torch

        self.optimizer.zero_grad()
        with torch.autocast("cuda", getattr(torch, self.options.dtype)):
            loss = torch.nn.functional.cross_entropy(self.model(self.x), self.labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def first_step(self):
        began_s = time.perf_counter()
        if self.tuned:
            import tuner.torch

            if self.options.budget:
                tuner.configure(budget=self.options.budget)
            tuner.torch.optimize(self.model)
        loss = self.step().item()
        elapsed_s = time.perf_counter() - began_s
        gradient = sum(parameter.grad.square().sum() for parameter in self.model.parameters()).sqrt()
        return {"seconds": elapsed_s, "loss": loss, "gradient_norm": gradient.item()}

    def capture(self):
        import torch

        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            time_ms(self.step, 2)
        with torch.cuda.graph(graph, stream=stream):
            self.step()
        self.work = graph.replay

    def time_ms(self, repeats):
        return time_ms(self.work, repeats)

    def layers(self):
        return layers(self.model)

    def kernels(self):
        return kernels(self.work)

    def host_calls(self):
        return host_calls(self.step)


@contextmanager
def trainers(name, sides, options):
    """Gives an `ask(method, *arguments)` for each. The processes start together, and run one at a time."""
    with remotes([partial(Trainer, name, side, options) for side in sides]) as started:
        yield [each.ask for each in started]
