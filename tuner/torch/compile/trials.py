"""Running compiled forms of a graph in such a way that the program cannot tell."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tuner import torch_compat as compat
from tuner.torch.compile.effects import changed_inputs
from tuner.torch.compile.nodes import hints
from tuner.torch.measuring import Work, bench


def copied(module: GraphModule) -> GraphModule:
    """It shares the module's tensors, real and fake, and has what Dynamo noted on it and on its inputs."""
    other = GraphModule(module, copy.deepcopy(module.graph))
    other.meta.update(module.meta)
    inputs = (each.graph.find_nodes(op="placeholder") for each in (module, other))
    for old, new in [(module, other), *zip(*inputs, strict=True)]:
        vars(new).update({name: value for name, value in vars(old).items() if not hasattr(new, name)})
    return other


def real_values(module: GraphModule, example_inputs: Sequence[Any]) -> dict[Node, Any]:
    """Of the placeholders, in order, and the attributes that are tensors.

    DistributedDataParallel hands over pieces of a graph with fake inputs. Those that one piece takes
    from another stay fake.
    """
    values = dict(zip(module.graph.find_nodes(op="placeholder"), example_inputs, strict=True))
    for node, value in values.items():
        if isinstance(value, compat.FakeTensor) and (real := compat.real_input(node)) is not None:
            values[node] = real
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(value := attrgetter(str(node.target))(module), torch.Tensor):
            values[node] = value
    return values


@contextmanager
def unseen(device: torch.device, captured: bool, drawing: Iterable[torch.device]) -> Iterator[None]:
    """Keeps the random state, the caller's modes, and Dynamo's context out of the trials.

    The generators of the `drawing` GPUs get a state of their own. Restoring the numbers would not do: a
    capture that fails leaves a state unusable, and one that inference mode has captured with refuses others.
    """
    on_gpu = device.type == "cuda"
    with ExitStack() as stack:
        stack.enter_context(compat.apart_from_the_compile())
        stack.enter_context(torch.random.fork_rng([]))
        for generator in [
            torch.cuda.default_generators[each.index] for each in drawing if each.type == "cuda"
        ]:
            stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(generator.clone_state())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if on_gpu:
            stack.enter_context(torch.cuda.device(device))
            stack.callback(torch.cuda.empty_cache)
            stack.callback(torch.cuda.synchronize)
        if captured:  # the default stream cannot be captured
            stream = bench(device.index)[1]
            stream.wait_stream(torch.cuda.current_stream())
            stack.enter_context(torch.cuda.stream(stream))
        yield


class Trial:
    """Stand-ins for a graph's tensors, with no hooks or gradients, and their own memory if it is written."""

    def __init__(self, module: GraphModule, example_inputs: Sequence[Any]) -> None:
        self._module = module
        values, changed = real_values(module, example_inputs), changed_inputs(module)
        self._copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._values = {node: self._stand_in(value, node in changed) for node, value in values.items()}
        self._leaves = [each for each in self._values.values() if getattr(each, "requires_grad", False)]
        # Autograd lets a graph write to an input only if it is no leaf.
        self._derived = {node for node in changed if not values[node].is_leaf}
        self.writes = bool(self._copies)

    def module(self) -> GraphModule:
        """A copy of the graph whose attributes are stand-ins too."""
        module = copied(self._module)
        for node, value in self._values.items():
            if node.op == "get_attr":
                path, _, name = str(node.target).rpartition(".")
                setattr(module.get_submodule(path), name, value)
        return module

    def work(self, compiled: Callable[..., Any]) -> Work:
        """One step: forward, and backward where gradients are needed. It has run once already."""
        nodes = self._module.graph.find_nodes(op="placeholder")
        inputs = [self._values[node] for node in nodes]
        derived = [place for place, node in enumerate(nodes) if node in self._derived]
        gradients: list[torch.Tensor] = []
        grad_enabled = torch.is_grad_enabled()

        def step() -> None:
            with torch.set_grad_enabled(grad_enabled):  # a graph may leave it switched
                given = list(inputs)
                for place in derived:
                    given[place] = given[place].clone()
                results = compiled(*given)
            outputs = [each for each in results if getattr(each, "grad_fn", None) is not None]
            if outputs and self._leaves:
                gradients[:] = gradients or map(torch.randn_like, outputs)
                with compat.no_autocast():
                    torch.autograd.grad(outputs, self._leaves, gradients, allow_unused=True)

        self.reset()
        step()
        return step

    def reset(self) -> None:
        """Before every run, or a position that the graph advances would leave its table."""
        for original, own in self._copies.items():
            own.copy_(original)

    def _stand_in(self, value: Any, changed: bool) -> Any:
        if not isinstance(value, torch.Tensor):
            return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value
        layout = (hints([value.storage_offset()])[0], hints(value.shape), hints(value.stride()))
        own = torch.empty(0, dtype=value.dtype, device=value.device)
        if isinstance(value, compat.FakeTensor):
            # Zero is an index into any table, and these floats are in the domain of most functions.
            storage = own.set_(own.untyped_storage(), *layout).untyped_storage()
            if own.set_(storage).zero_().is_floating_point():
                own.uniform_(0.1, 0.9)
        else:
            storage = value.untyped_storage()
        if changed:
            if storage not in self._copies:
                self._copies[storage] = storage.clone()
            storage = self._copies[storage]
        own.set_(storage, *layout)
        if isinstance(value, torch.nn.Parameter):
            return torch.nn.Parameter(own, value.requires_grad)
        return own.requires_grad_(value.requires_grad)
