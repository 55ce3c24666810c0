"""`optimize`: giving a model's layers a forward pass that looks for a tuned plan."""

import inspect
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from tuner.errors import InputError
from tuner.torch import recording
from tuner.torch.adaptive import WAITING, Needs
from tuner.torch.decisions import decide
from tuner.torch.eager import postponing
from tuner.torch.eager.norm_layers import NORM_KINDS, norm_forward
from tuner.torch.eager.policies import PLAIN, POLICIES, LayerPolicy, Load
from tuner.torch.eager.rests import LEAST_LAYERS, Rests
from tuner.torch.eager.tables import POSTPONED, Memo
from tuner.torch.flags import benchmarking, makes_gradients, read_flags
from tuner.torch.ops import DTYPES, LINEAR, LayerOp, Signature, conv_geometry
from tuner.torch_compat import FORWARD_METHODS, PARAMETERS, conv_forward, intercepted

PRODUCT_KINDS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.Linear,
)
KINDS = (*PRODUCT_KINDS, *NORM_KINDS)

_MOST_SIGNATURES = 64  # for each layer

_Model = TypeVar("_Model", bound=nn.Module)


def optimize(model: _Model, example_inputs: Any = None) -> _Model:
    """Route the model's convolutions, linear layers and norms through tuned plans, in place.

    Args:
        model: Any module. It is returned.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. Anything else, a list
            too, is the one argument. The model runs once on them, so that its plans are found now, within one
            total budget and under the autocast and gradient modes in force. Its buffers, its gradients and
            the random state stay as they were. Without them, plans are found at the end of its first call.
    """
    check_module(model)
    for module in model.modules():
        if isinstance(module, KINDS) and not isinstance(module, Tuned) and not why_not_routed(module):
            original: type = type(module)
            module.__class__ = _tuned_class(original)
        if isinstance(module, Tuned):
            module.__dict__.setdefault(POLICIES, Memo(_MOST_SIGNATURES))
    postponing.unhook(model)
    layers: list[nn.Module] = [each for each in model.modules() if isinstance(each, Tuned)]
    tables = [each.__dict__[POLICIES] for each in layers]
    load = Load()
    rests = Rests(load, layers) if len(layers) >= LEAST_LAYERS else None
    for place, table in enumerate(tables):
        table.layers_left = len(tables) - place
        table.join(load, rests)
    rehearse = partial(_rehearse, model, example_inputs)
    if example_inputs is None or not postponing.run_as_first_call(rehearse, tables):
        postponing.hook_first_call(model, tables)
    return model


def undo(model: _Model) -> _Model:
    """Give back to PyTorch every layer that `optimize` routed, and return the model."""
    check_module(model)
    postponing.unhook(model)
    for module in model.modules():
        if isinstance(module, Tuned):
            module.__class__ = _untuned_class(type(module))
            if (table := module.__dict__.pop(POLICIES, None)) is not None and table.load:
                table.load.pop(id(table), None)
    return model


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}")


def why_not_routed(module: nn.Module) -> str:
    kind = next(kind for kind in KINDS if isinstance(module, kind))
    for method in FORWARD_METHODS:
        if method in module.__dict__ or getattr(type(module), method, None) is not getattr(
            kind, method, None
        ):
            return f"it has a {method} of its own"
    if isinstance(module, LazyModuleMixin):
        return "it is lazy; run the model once before optimize"
    return "it is parametrized; call optimize before parametrizing" if is_parametrized(module) else ""


class Tuned:
    """Comes before a layer's own class. Unlike a patched method, a class survives every way of copying."""

    original_class: Any

    def forward(self: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if torch.compiler.is_compiling() or args or kwargs or type(input) not in PLAIN:
            return self.original_class.forward(self, input, *args, **kwargs)
        attributes = self.__dict__
        table = attributes.get(POLICIES)  # which a new layer that was made from this one's class lacks
        rests = None if table is None else table.rests
        passes = rests and rests.passes(table.layers_left, input)
        if not passes and intercepted():
            packs = recording.is_active() and isinstance(self, nn.Linear) and input.layout is torch.strided
            return _packed_linear(self, input) if packs else self.original_class.forward(self, input)
        try:  # `Module.__getattr__` is slow
            parameters = attributes[PARAMETERS]
            w, bias = parameters["weight"], parameters["bias"]
        except KeyError:  # pruned, parametrized or replicated
            w, bias = self.weight, self.bias
        if passes:
            return _in_pytorch(self, input, w, bias)
        if table is None or type(w) not in PLAIN or type(bias) not in PLAIN:
            return self.original_class.forward(self, input)
        if table.left and table.leaves(input, w):
            return _in_pytorch(self, input, w, bias)
        original, is_conv = self.original_class.forward, not isinstance(self, nn.Linear)
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
        try:
            key = (
                (input.shape, input.stride(), input.dtype, input.device, input.requires_grad),
                (w.shape, w.stride(), w.dtype, w.device, w.requires_grad),
                bias is None or (bias.shape, bias.stride(), bias.dtype, bias.device, bias.requires_grad),
                is_conv
                and (self.stride, self.padding, self.dilation, self.output_padding, self.padding_mode),
                (dtype, makes_gradients(), read_flags(is_conv, dtype or w.dtype)),
            )
            policy = table.get(key)
        except (RuntimeError, TypeError, AttributeError):  # a nested tensor, a list for a tuple, or no tensor
            return original(self, input)
        if policy is None:
            needs = partial(_needs, self, input, w, bias, dtype)
            policy = table.missed(self, input, key, self.original_class, needs)
            if policy is WAITING:
                return _in_pytorch(self, input, w, bias)
            if policy is POSTPONED:
                with benchmarking(False):  # PyTorch keeps its first pick, which will be the plan's rival
                    return original(self, input)
        if isinstance(policy, str):
            return original(self, input)
        capturing = (policy.captured or policy.eager) and torch.cuda.is_current_stream_capturing()
        autograd = policy.captured if capturing else policy.autograd_now()
        primes = policy.unprimed and policy.wants_priming() and not capturing
        if primes:
            policy.prime(input.device, forward=True)
        elif not (autograd or capturing):
            table.leave(input, w, policy)
        if autograd and rests:
            rests.ran(policy)
        y = autograd(input, w, bias) if autograd else original(self, input)
        if primes and policy.unprimed:
            y.register_hook(lambda _: policy.prime(w.device, forward=False))  # on autograd's own thread
        return y

    def __reduce_ex__(self, protocol: Any) -> Any:
        if type(self) is not _tuned_class(self.original_class):  # a copy keeps what was mixed in since
            return super().__reduce_ex__(protocol)
        return _blank, (self.original_class,), self.__getstate__()


def _in_pytorch(layer: Any, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Having the parameters at hand repays some of our lookup."""
    if isinstance(layer, nn.Linear):
        return functional.linear(x, w, bias)
    return layer.original_class.forward(layer, x) if layer.transposed else conv_forward(layer, x, w, bias)


@cache
def _tuned_class(original: type) -> type:
    # Under the original's names it prints as before, and torch.fx still takes it for a leaf.
    names: dict[str, Any] = {"original_class": original, "__module__": original.__module__}
    for kind, (function, ranks) in NORM_KINDS.items():
        if issubclass(original, kind):
            names |= {"forward": norm_forward, "norm_function": function, "norm_ranks": ranks}
    return type(original.__name__, (Tuned, original), names)


def _untuned_class(kind: type) -> type:
    """Without `Tuned`, but with all that was mixed in after it, as sharding and parametrizing do.

    Such a class is copied, not changed, since layers of other models may have it too.
    """
    if not issubclass(kind, Tuned):
        return kind
    if Tuned in kind.__bases__:
        return kind.original_class
    members = {name: value for name, value in vars(kind).items() if name not in ("__dict__", "__weakref__")}
    codes = (
        getattr(inspect.unwrap(getattr(each, "fget", each)), "__code__", None) for each in members.values()
    )
    if any(code and "super" in code.co_names for code in codes):
        return kind  # its methods would fail in a copy, and without policies `Tuned` only passes calls on
    metaclass: Any = type(kind)
    return metaclass(kind.__name__, tuple(map(_untuned_class, kind.__bases__)), members)


def _blank(original: type) -> object:
    return object.__new__(_tuned_class(original))


# The only names of ours in a saved model, and those under which every release looks for them.
_blank.__module__, Memo.__module__ = "tuner.torch.modules", "tuner.torch.choices"


def _packed_linear(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """With a strided input or gradient, PyTorch would run other problems than plans are sought for."""
    y = layer.original_class.forward(layer, x.contiguous())
    if y.requires_grad:
        y.register_hook(lambda dy: None if dy is None else dy.contiguous())
    return y


def _needs(
    layer: Any, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, autocast: torch.dtype | None
) -> Needs | str:
    """Or why no plan could serve the call."""
    tensors = [x, w] if bias is None else [x, w, bias]
    dtype = autocast if autocast and x.is_cuda else x.dtype
    for tensor in tensors:
        if tensor.dtype not in DTYPES:
            return f"its dtype is {tensor.dtype}, not one of {', '.join(DTYPES.values())}"
        if tensor.layout is not torch.strided or tensor.is_nested:
            return "a tensor is not dense"
        if tensor.device != x.device or (tensor.dtype != dtype and not (autocast and x.is_cuda)):
            return "its tensors differ in device or dtype"
    try:
        geometry = LINEAR
        if not isinstance(layer, nn.Linear):
            if layer.padding_mode != "zeros":
                return f"its padding mode is {layer.padding_mode!r}, not 'zeros'"
            steps = (layer.stride, layer.padding, layer.dilation, layer.groups)
            geometry = conv_geometry(w.shape[2:], *steps, layer.transposed, layer.output_padding)
            geometry = geometry.laid_out_for(x, w)
        op = LayerOp("fprop", geometry, tuple(x.shape), tuple(w.shape), dtype, bias is not None)
        op.problem()
    except InputError as error:
        return str(error)
    if bias is not None and bias.shape != op.tensors()[2].shape:
        return "its bias does not have one element for each channel"
    signature = Signature.of(op, tensors)
    gradients = [op.bare(name) for n, name in enumerate(("dgrad", "wgrad")) if signature.needs[n]]
    ops, device = (op, *gradients), x.device
    return Needs(
        ops, device, lambda: LayerPolicy(signature, [decide(each, device, benchmark=False) for each in ops])
    )


def _rehearse(model: nn.Module, inputs: Any) -> None:
    """A forward pass is enough, since a policy is made for all its directions at once."""
    args = inputs if isinstance(inputs, tuple) else () if isinstance(inputs, Mapping) else (inputs,)
    clones = {each: each.clone() for each in model.buffers() if not nn.parameter.is_lazy(each)}
    places = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if buffer in clones
    ]
    devices = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    try:
        for module, name, buffer in places:
            setattr(module, name, clones[buffer])
        with torch.random.fork_rng(sorted(devices)):
            model(*args, **(inputs if isinstance(inputs, Mapping) else {}))
    finally:
        for module, name, buffer in places:
            now = getattr(module, name, None)
            # One that was replaced by another size is a table that grew, and the module may remember that.
            if now is clones[buffer] or (now is not None and now.shape == buffer.shape):
                setattr(module, name, buffer)
