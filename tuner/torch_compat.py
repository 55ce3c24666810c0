"""Every private name of PyTorch's that we use, and what is done where a release lacks it.

Importing this imports PyTorch, so the runtime does it only once the user has. Most of the names are here
because the public way takes as long as the rest of a call.
"""

import pkgutil
import re
import sys
import threading
import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from importlib.metadata import EntryPoint
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

import torch


@cache
def _warn(path: str, otherwise: str) -> None:
    message = f"PyTorch {torch.__version__} lacks {path.replace(':', '.')}, so {otherwise}"
    warnings.warn(f"{message}; upgrade cudnn-tuner", RuntimeWarning, stacklevel=3)


def _find(path: str, otherwise: str = "a slower way is taken") -> Any:
    """What `module:attribute` names, or else None after one warning."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        _warn(path, otherwise)
        return None


def _all_found(*values: Any) -> bool:
    return all(value is not None for value in values)


def _find_for_cuda(path: str) -> Any:
    """Builds for other devices lack these, and never need them."""
    return torch.version.cuda and _find(path)


def _public_storage_at(pointer: int, device: torch.device, size_bytes: int) -> torch.UntypedStorage:
    interface = {"shape": (size_bytes,), "typestr": "|u1", "data": (pointer, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface)).untyped_storage()


def _public_fp32_precision(backend: str, operator: str) -> str:
    backends: Any = torch.backends
    return (backends.cudnn.conv if operator == "conv" else backends.cuda.matmul).fp32_precision


def _public_memory_format(tensor: torch.Tensor) -> torch.memory_format:
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim(), torch.contiguous_format)
    is_last = tensor.is_contiguous(memory_format=last) and not tensor.is_contiguous()
    return last if is_last else torch.contiguous_format


@contextmanager
def _public_no_autocast() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


_cudnn = torch.backends.cudnn
increment_version = _find("torch:_C._increment_version") or torch.autograd.graph.increment_version
storage_at = _find("torch:_C._construct_storage_from_data_pointer") or _public_storage_at
current_device = _find_for_cuda("torch:_C._cuda_getDevice") or torch.cuda.current_device
current_stream = _find_for_cuda("torch:_C._cuda_getCurrentRawStream") or (
    lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream
)
empty_strided_cuda = _find_for_cuda("torch:_C._dynamo.guards._empty_strided_cuda") or (
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
)
fp32_precision = _find("torch:_C._get_fp32_precision_getter") or _public_fp32_precision
cudnn_enabled = _find("torch:_C._get_cudnn_enabled") or (lambda: _cudnn.enabled)
cudnn_deterministic = _find("torch:_C._get_cudnn_deterministic") or (lambda: _cudnn.deterministic)
cudnn_benchmark = _find("torch:_C._get_cudnn_benchmark") or (lambda: _cudnn.benchmark)
set_cudnn_benchmark = _find("torch:_C._set_cudnn_benchmark") or partial(setattr, _cudnn, "benchmark")
all_deterministic = (
    _find("torch:_C._get_deterministic_algorithms") or torch.are_deterministic_algorithms_enabled
)
no_autocast = _find("torch:_C._DisableAutocast") or _public_no_autocast
memory_format_of = _find("torch._prims_common:suggest_memory_format") or _public_memory_format
has_storage = _find("torch:_C._has_storage", "gradients are left to PyTorch") or (lambda tensor: False)
spin_gpu = _find("torch.cuda:_sleep", "GPU times include waits for the host") or (lambda cycles: None)
_top_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks", "a layer never gives up its plans")
PARAMETERS, BUFFERS = "_parameters", "_buffers"  # in a module's `__dict__`
for _table in {PARAMETERS, BUFFERS} - vars(torch.nn.Module()).keys():
    _warn(f"torch.nn:Module.{_table}", "a slower way is taken")
CAN_SCALE = _all_found(
    scaled_mm := _find("torch:_scaled_mm", "8-bit matmuls are left to Inductor"),
    int_mm := _find("torch:_int_mm", "8-bit matmuls are left to Inductor"),
)
# The calls that the backend matches, by their names in a graph. One that is renamed is left to Inductor.
SCALED_ARGUMENTS = {
    "_int_mm": "input mat2",
    "_scaled_mm": "input mat2 scale_a scale_b bias scale_result out_dtype use_fast_accum",
    # What `torch.nn.functional.scaled_mm` calls.
    "_scaled_mm_v2": (
        "input mat2 scale_a recipe_a swizzle_a scale_b recipe_b swizzle_b bias out_dtype contraction_dim "
        "use_fast_accum"
    ),
}
# A subclass that overrides one of these computes something else than its base class.
FORWARD_METHODS = ("forward", "_conv_forward")
_find("torch.nn:Conv2d._conv_forward", "a subclass that changes only how it convolves may be replaced")


_abandoned: list[torch.cuda.CUDAGraph] = []


def conv_forward(layer: Any, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """What a convolution layer that is not transposed runs, once it has fetched its parameters."""
    return layer._conv_forward(x, w, bias)


def abandon_capture(graph: torch.cuda.CUDAGraph, ordinal: int, pool: Any) -> None:
    """After one that CUDA refused, the allocator takes it to be under way, and never frees memory again."""
    otherwise = "a failed capture keeps its memory"
    end = _find("torch:_C._cuda_endAllocateToPool", otherwise)
    release = _find("torch:_C._cuda_releasePool", otherwise)
    _abandoned.append(graph)  # the allocator of pinned memory may still point to it
    if _all_found(end, release):
        with suppress(RuntimeError):  # PyTorch ended it
            end(ordinal, pool)
            release(ordinal, pool)


def has_saved_tensor_hooks() -> bool:
    """True in both runs of a non-reentrant checkpoint, which must save the same tensors."""
    return _top_hooks is None or _top_hooks(True) is not None


def saved_tensors_keeper() -> Any:
    """Under such hooks, what lives for as long as a tensor that is saved now may be asked for.

    None for those that are known to run nothing again, such as `save_on_cpu`'s.
    """
    unpack = _top_hooks and _top_hooks(True)[1]
    if getattr(unpack, "__module__", None) == torch.autograd.graph.__name__:
        return None
    return unpack if isinstance(unpack, FunctionType) else saved_tensors_keeper


_for_layers = partial(_find, otherwise="optimized layers are left to PyTorch")
_CAN_SEE_MODES = _all_found(
    _dispatch_modes := _for_layers("torch:_C._len_torch_dispatch_stack"),
    _transformed := _for_layers("torch:_C._are_functorch_transforms_active"),
    _tracing := _for_layers("torch:_C._is_tracing"),
    _function_modes := _for_layers("torch:_C._len_torch_function_stack"),
    _function_mode_at := _for_layers("torch:_C._get_function_stack_at"),
    _DefaultDevice := _for_layers("torch.utils._device:DeviceContext"),
    _for_layers("torch.autograd.forward_ad:_current_level"),
)


def _intercepted() -> bool:
    """Whether a tracer, a transform or a mode must see the operators that run."""
    return bool(
        _dispatch_modes()
        or _transformed()
        or _tracing()
        or torch.autograd.forward_ad._current_level >= 0
        or (_function_modes() and _has_function_mode())
    )


def _has_function_mode() -> bool:
    """Other than the default device, which concerns only new tensors."""
    return not all(isinstance(_function_mode_at(n), _DefaultDevice) for n in range(_function_modes()))


intercepted: Callable[[], bool] = _intercepted if _CAN_SEE_MODES else lambda: True

_for_recording = partial(_find, otherwise="nothing can be recorded")
CAN_RECORD = _all_found(
    DispatchMode := _for_recording("torch.utils._python_dispatch:TorchDispatchMode"),
    can_decompose := _for_recording("torch._ops:OpOverload._can_decompose"),
)
inner_convolution = _find("torch:ops.aten._convolution", "it is not recorded")
addmm_activation = _find("torch:ops.aten._addmm_activation", "it is not recorded")

_for_rewriting = partial(_find, otherwise="the backend replaces no layer")
CAN_REWRITE = _all_found(
    FakeTensor := _for_rewriting("torch._subclasses:FakeTensor"),
    OpOverload := _for_rewriting("torch._ops:OpOverload"),
    python_dispatcher := _for_rewriting("torch._dispatch.python:enable_python_dispatcher"),
    _for_rewriting("torch:_C._enter_dual_level"),
    foreach_mul := _for_rewriting("torch:_foreach_mul"),
    foreach_add_ := _for_rewriting("torch:_foreach_add_"),
    foreach_copy_ := _for_rewriting("torch:_foreach_copy_"),
    foreach_sub := _for_rewriting("torch:_foreach_sub"),
    _for_rewriting("torch:ops.aten.add.Tensor._schema"),
    _OpOverloadPacket := _for_rewriting("torch._ops:OpOverloadPacket"),
    _for_rewriting("torch:ops.aten.add._qualified_op_name"),
    _for_rewriting("torch:Tensor._version"),
    _TracingContext := _for_rewriting("torch._guards:TracingContext"),
    no_dispatch_modes := _for_rewriting("torch.utils._python_dispatch:_disable_current_modes"),
)
native_attention = _find("torch:_native_multi_head_attention", "it is not opened up")
log_use = _find("torch:_C._log_api_usage_once", "fewer steps may be fused")


def starts_forward_mode(target: Any) -> bool:
    """By name, as releases differ in which function of that name a graph calls."""
    return getattr(target, "__name__", None) == "_enter_dual_level"


MODULE_STACK = "nn_module_stack"  # in a node's `meta`


def module_path(node: Any) -> str:
    """Of the module that made a call. Dynamo writes it as code: "L['self']._modules['layers'][0]"."""
    code, _ = next(reversed(node.meta.get(MODULE_STACK, {}).values()), ("", None))
    return ".".join([word for word in re.findall(r"\w+", code) if word not in ("getattr", "_modules")][2:])


def is_pure_operator(target: Any) -> bool:
    return isinstance(target, OpOverload) and not target._schema.is_mutable


def namespace_of(target: Any) -> str:
    """Of an operator of the dispatcher's. For anything else it is empty."""
    if isinstance(target, _OpOverloadPacket):
        return target._qualified_op_name.partition("::")[0]
    return target.namespace if isinstance(target, OpOverload) else ""


def was_written(fake: torch.Tensor) -> bool:
    """While Dynamo traced. Where that is not counted, it may have been."""
    return fake.is_inference() or fake._version > 0


def real_input(placeholder: Any) -> torch.Tensor | None:
    """The program's tensor that a placeholder stands for, if Dynamo noted it."""
    example = getattr(placeholder.meta.get("grapharg"), "example", None)
    return example if isinstance(example, torch.Tensor) else None


def has_fixed_address(placeholder: Any) -> bool:
    """As parameters and buffers do, and what the program marked so."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


# Dynamo and Inductor take seconds to import, so their names are sought at each use.


def inductor() -> tuple[Any, ...] | None:
    """Its compiler, its configuration, and the function that gives a mode's options."""
    paths = (
        "torch._inductor.compile_fx:compile_fx",
        "torch._inductor:config",
        "torch._inductor:list_mode_options",
    )
    found = tuple(_find(path, "the backend runs its graphs uncompiled") for path in paths)
    return found if _all_found(*found) else None


def inductors_settings(patches: dict[str, Any]) -> list[tuple[str, Any]]:
    """Those that bear on its code, and read the same in every process."""
    portable = _find("torch._inductor:config.save_config_portable", "verdicts ignore its global settings")
    settings = (portable() if portable else {}) | patches
    return sorted(item for item in settings.items() if isinstance(item[1], bool | int | float | str))


@contextmanager
def apart_from_the_compile() -> Iterator[None]:
    """For compiling and running a graph inside a backend, before the compile whose result it returns.

    Dynamo's records refuse a backward pass that is compiled only when it runs. Under DistributedDataParallel
    a first call would give fake results, and a backward pass would count as one of the model's buckets.
    """
    config = _find("torch._functorch:config", "a backward pass may not be timed")
    context = _TracingContext.try_get() or SimpleNamespace()
    cleared = {"fakify_first_call": False, "ddp_optimizer_ctx": None}
    before = {name: getattr(context, name, value) for name, value in cleared.items()}
    vars(context).update(cleared)
    try:
        with (
            no_dispatch_modes(),
            config.patch(force_non_lazy_backward_lowering=True) if config else nullcontext(),
        ):
            yield
    finally:
        vars(context).update(before)


def can_withhold_captures(patches: dict[str, Any]) -> bool:
    """Whether `no_inductor_captures` holds for what is compiled with these options."""
    config = _find("torch._inductor:config", "a graph is compiled once more")
    trees = getattr(getattr(config, "triton", None), "cudagraph_trees", False)
    # Inductor reads some of them as it compiles and others as it runs, so only the plainest case is taken.
    return bool(
        trees
        and hasattr(config.triton, "cudagraph_capture_sizes")
        and getattr(config, "cudagraph_policy", None) is None
        and not patches.keys() & {"triton.cudagraph_trees", "cudagraph_policy"}
    )


def no_inductor_captures() -> Any:
    """Code that was compiled for CUDA graphs runs without them, and leaves Inductor's trees as they are."""
    config = _find("torch._inductor:config", "a graph is compiled once more")
    return config.patch({"triton.cudagraph_capture_sizes": ()})


def no_donated_buffers() -> Any:
    """A backward pass that is compiled before it runs would otherwise refuse `retain_graph`."""
    config = _find("torch._functorch:config", "a backward pass may not be timed")
    return config.patch(donated_buffer=False) if hasattr(config, "donated_buffer") else nullcontext()


@contextmanager
def unlisted_code() -> Iterator[None]:
    """Inductor lists the modules that it loads for good. Those with constants now go with their last user."""
    listed = _find("torch._inductor.codecache:PyCodeCache.modules", "trials keep their frozen weights")
    count = len(listed or ())
    try:
        yield
    finally:
        for module in (listed or [])[count:]:
            if any(isinstance(value, torch.Tensor) for value in vars(module).values()):
                listed.remove(module)
                if sys.modules.get(name := module.__name__) is module:
                    del sys.modules[name]


def restarts_tracing(error: BaseException) -> bool:
    """Whether it is Dynamo's own signal to trace the function again, which must reach it."""
    restart = _find("torch._dynamo.exc:RestartAnalysis", "graphs with symbolic floats are not timed")
    return isinstance(error, restart or ())


def lowering() -> SimpleNamespace | None:
    """What it takes to have Inductor's Python code call a function of ours in an operator's place."""
    paths = (
        "lowering:register_lowering",
        "lowering:fallback_handler",
        "select_algorithm:ExternKernelChoice",
        "ir:ExternKernel.require_exact_strides",
        "ir:ExternKernel.realize_input",
        "ir:FixedLayout",
        "utils:convert_shape_to_inductor",
        "virtualized:V",
        "virtualized:ops",
        "ir:Pointwise.create",
    )
    found = [_find(f"torch._inductor.{path}", "plans are called through the dispatcher") for path in paths]
    if not _all_found(*found):
        return None
    register_lowering, fallback, extern_kernel, exact, realized, layout, sizes, state, ops, pointwise = found

    def register(operator: Any, lower: Callable[..., Any]) -> None:
        def lowered(*arguments: Any, **keywords: Any) -> Any:
            # Other wrappers than Python's can call only operators.
            is_python = not (state.graph.cpp_wrapper or getattr(state.graph, "fx_wrapper", False))
            chosen = lower if is_python else fallback(operator, add_to_fallback_set=False)
            return chosen(*arguments, **keywords)

        register_lowering(operator, type_promotion_kind=None)(lowered)

    def with_strides(tensor: Any, strides: list[Any]) -> Any:
        tensor.realize()
        return realized(exact(tensor, sizes(strides)))

    return SimpleNamespace(
        register=register,
        extern_kernel=extern_kernel,
        with_strides=with_strides,
        layout=lambda device, dtype, shape, strides: layout(device, dtype, shape, sizes(strides)),
        sizes=sizes,
        ops=ops,
        pointwise=pointwise,
        current_value=lambda: state.graph.current_node.meta["val"],
    )


def reset_inductors_graphs() -> None:
    if reset := _find("torch._inductor.cudagraph_trees:reset_cudagraph_trees", "its CUDA graphs are kept"):
        reset()


def inductors_threads() -> Container[threading.Thread]:
    """They build `torch.compile`'s C++ kernels when its cache is cold, and then idle until the exit."""
    try:
        pool = sys.modules["torch._inductor.async_compile"].AsyncCompile.pool
        return pool()._threads if pool.cache_info().currsize else ()
    except KeyError:
        return ()
    except AttributeError:
        _warn("torch._inductor.async_compile:AsyncCompile.pool", "its threads may prevent replays")
        return ()


def add_backend(entry: EntryPoint) -> None:
    """`register_backend` will not do: PyTorch calls it too for an entry point, and refuses a name twice."""
    backends = _find("torch._dynamo.backends.registry:_BACKENDS", "the backend's name needs an install")
    if backends is not None:
        backends.setdefault(entry.name, entry)


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """What `torch.compile` was given, if it made this."""
    wrapper = _find("torch._dynamo:OptimizedModule", "a summary's names begin with the wrapper's")
    return next(model.children()) if isinstance(model, wrapper or ()) else model


def called_model(frame: FrameType) -> object:
    """The module or the compiled function that a frame is the call of, or None."""
    code = frame.f_code
    if code.co_name == "compile_wrapper" and "_dynamo" in code.co_filename:
        return frame.f_locals.get("fn")
    # Reading a frame's variables keeps their values for as long as it runs, so others are not looked into.
    kind = frame.f_globals.get(code.co_qualname.partition(".")[0])
    if code.co_name == "forward" or (isinstance(kind, type) and issubclass(kind, torch.nn.Module)):
        return model if isinstance(model := frame.f_locals.get("self"), torch.nn.Module) else None
    return None
