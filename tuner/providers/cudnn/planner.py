"""Asking cuDNN for knob spaces and building its plans, with a GPU or from a device profile."""

import atexit
import ctypes
import sys
import weakref
from array import array
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache, partial
from typing import Any

from tuner.cuda.driver import on_device
from tuner.errors import CudaError, InputError, UnsupportedError
from tuner.graphs.problem import AnyProblem
from tuner.knob_spaces.engines import Engine, EngineConfig
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.space import KnobSpace
from tuner.providers.cudnn.catalogue import Catalogue
from tuner.providers.cudnn.handles import Handle, thread_handle
from tuner.providers.cudnn.library import calling, frontend, translated
from tuner.providers.cudnn.lowering import empty_graph, frontend_graph, lower
from tuner.providers.platform import OnDevice

_lower = lru_cache(maxsize=64)(lower)


class CudnnPlan:
    """A built engine config. Without a `problem`, the graph takes the pointers as they are."""

    def __init__(self, graph: Any, problem: AnyProblem | None, ordinal: Any) -> None:
        _plans.add(self)
        self._graph, self._ordinal = graph, ordinal
        self._execute = graph._execute_with_raw_ptrs
        self._scalars = [ctypes.c_float(value) for value in _lower(problem).scalars] if problem else []
        self._aliases = _lower(problem).aliases if problem else ()
        self._scalar_pointers = [ctypes.addressof(scalar) for scalar in self._scalars]
        with calling("get_workspace_size"):
            self.workspace_bytes: int = graph.get_workspace_size()

    def launch(self, pointers: list[int], workspace: int, stream: int, handle: Handle | None = None) -> None:
        on_stream = (handle or thread_handle(self._ordinal)).on(stream)
        packed = array("Q", pointers)
        if self._scalars:
            packed.extend([*map(pointers.__getitem__, self._aliases), *self._scalar_pointers])
        try:
            self._execute(*packed.buffer_info(), workspace, on_stream)
        except Exception as error:
            raise translated("cudnnBackendExecute", error) from None

    def serialize(self) -> bytes:
        with calling("serialize"):
            return self._graph.serialize(as_bytes=True)


_plans: weakref.WeakSet[CudnnPlan] = weakref.WeakSet()


class _Farewell:
    """Lets go of the frontend's objects as Python shuts down, since it prints pages about any that remain.

    PyTorch never frees an autograd graph that is alive by then, nor the plans that it refers to.
    """

    def __del__(self, plans: weakref.WeakSet[CudnnPlan] = _plans) -> None:
        for plan in list(plans):
            vars(plan).clear()


# The table of modules is emptied after the last exit handler, which may still run a plan.
atexit.register(lambda: sys.modules.update({f"{__name__}.farewell": _Farewell()}))  # type: ignore[dict-item]


class Planner(OnDevice):
    """cuDNN for one device. Use it from the thread that made it."""

    def __init__(
        self, platform: Platform, ordinal: int | None, profile: str | None, fast_accumulation: bool = False
    ) -> None:
        super().__init__(platform, ordinal, profile)
        self._lower = lowered = partial(_lower, fast_accumulation=True) if fast_accumulation else _lower
        self._handle = None if ordinal is None else thread_handle(ordinal).pointer
        self._target: dict[str, Any] = {"handle": self._handle}
        if profile is not None:
            try:
                with calling("create_device_properties"):
                    properties = frontend().create_device_properties(profile)
            except CudaError as error:
                raise InputError(
                    f"cuDNN refuses the device profile of {platform.device.name}: {error.status}"
                ) from None
            self._target = {"device_property": properties, "sm_version": platform.device.architecture}
        handle = self._handle
        self._catalogue = lru_cache(maxsize=64)(lambda problem: Catalogue(lowered(problem), handle, profile))

    def space(self, problem: AnyProblem, leaders: int | None = None) -> KnobSpace:
        """Whole knob ranges and the heuristic lists. It has no engines if cuDNN declines the graph.

        With `leaders`, only so many heuristic entries and their engines, in a fraction of the time.
        """
        with self._current():
            try:
                catalogue = self._catalogue(problem)
            except UnsupportedError:
                return KnobSpace(0, ())
            heuristics = self._heuristics(problem, "A")[:leaders]
            leading = sorted({config.engine for config in heuristics})
            engines = catalogue.engines(leading if leaders else range(catalogue.engine_count))
            listed = () if leaders else self._heuristics(problem, "FALLBACK")
        fallbacks = tuple(config for config in listed if config not in heuristics)
        return KnobSpace(catalogue.engine_count, engines, heuristics, fallbacks)

    def engine(self, problem: AnyProblem, number: int) -> Engine | None:
        """One engine with its notes, if it applies."""
        with self._current(), suppress(CudaError):
            return next(iter(self._catalogue(problem).engines([number])), None)
        return None

    def screen(self, problem: AnyProblem, config: EngineConfig) -> int:
        """The bytes of workspace that a config needs, or UnsupportedError. Nothing is compiled."""
        with self._current():
            return self._catalogue(problem).workspace_bytes(config)

    def build(self, problem: AnyProblem, config: EngineConfig) -> CudnnPlan:
        """Raises UnsupportedError for a config that does not build."""
        with self._current():
            graph = frontend_graph(self._lower(problem), **self._target)
            knobs = {getattr(frontend().knob_type, name): value for name, value in config.knobs}
            try:
                with calling("build_plan_at_index"):
                    graph.create_execution_plan(config.engine, knobs)
                    graph.build_plan_at_index(0)
            except CudaError as error:
                if "BAD_PARAM" in error.status:
                    raise UnsupportedError(error.call, error.status) from None
                raise
            return CudnnPlan(graph, problem, self.ordinal)

    def restore(self, problem: AnyProblem | None, code: bytes) -> CudnnPlan:
        """The plan that `CudnnPlan.serialize` wrote, without compiling or running it."""
        with self._current(), calling("deserialize"):
            graph = empty_graph(**self._target)
            on_handle = () if self._handle is None else (self._handle,)
            graph.deserialize(*on_handle, code, run_warmup=False)
            return CudnnPlan(graph, problem, self.ordinal)

    def _heuristics(self, problem: AnyProblem, mode: str) -> tuple[EngineConfig, ...]:
        configs = []
        with suppress(UnsupportedError), calling("create_execution_plans"):
            graph = frontend_graph(self._lower(problem), **self._target)
            graph.create_execution_plans([getattr(frontend().heur_mode, mode)])
            for index in range(graph.get_execution_plan_count()):
                engine, knobs = graph.get_engine_and_knobs_at_index(index)
                configs.append(EngineConfig.of(engine, {knob.name: value for knob, value in knobs.items()}))
        return tuple(dict.fromkeys(configs))

    def _current(self) -> AbstractContextManager[None]:
        return nullcontext() if self.ordinal is None else on_device(self.ordinal)
