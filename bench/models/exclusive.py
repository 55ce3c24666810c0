"""Letting several models compile side by side, while only one at a time runs anything on the GPU."""

import fcntl
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch


class Exclusive:
    """A lock among processes. A process's threads share it, as autograd's runs while the main one waits."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT)
        self._depth, self._counting = 0, threading.Lock()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._counting:
            if not self._depth:
                fcntl.flock(self._file, fcntl.LOCK_EX)
            self._depth += 1
        try:
            yield
        finally:
            with self._counting:
                self._depth -= 1
                if not self._depth:
                    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
                        torch.cuda.synchronize()
                    fcntl.flock(self._file, fcntl.LOCK_UN)

    @contextmanager
    def while_compiling(self, first_run_compiles: bool = False) -> Iterator[None]:
        """Holds it wherever Inductor or the backend times or runs something.

        A first run that compiles for minutes, as max-autotune's does, holds it only for its timings.
        """
        from torch._inductor.output_code import CompiledFxGraph
        from torch._inductor.runtime.benchmarking import benchmarker

        from tuner.torch.compile import choosing

        places = [
            *[(CompiledFxGraph, "__call__")] * (not first_run_compiles),
            *((choosing, name) for name in ("judge", "paired_times", "waits_for_the_gpu")),
        ]
        timed = self.held()(benchmarker.benchmark_gpu)

        def warmed(work: Callable[[], object], *arguments: Any, **keywords: Any) -> Any:
            work()  # which may compile for seconds
            return timed(work, *arguments, **keywords)

        with ExitStack() as stack:
            stack.enter_context(patch.object(benchmarker, "benchmark_gpu", warmed))
            for owner, name in places:
                stack.enter_context(patch.object(owner, name, self.held()(getattr(owner, name))))
            yield
