"""Goes through a model's nodes: folds those of constants, writes the others into a draft, notes faults."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from tuner.graphs.core import Value
from tuner.graphs.errors import InputError
from tuner.graphs.importer.draft import ONNX_DTYPES, Draft, Ints, Operand, Varying, type_name
from tuner.graphs.importer.files import MAX_SHAPE_ELEMENTS, ONNX_ERRORS, Tensors, kind_of_node, subgraphs
from tuner.graphs.importer.folding import Folder, can_fold
from tuner.graphs.importer.operators import AS_FUNCTIONS, NEVER_FOLDED, OPERATORS, UseDefinition
from tuner.graphs.importer.patterns import RULES
from tuner.graphs.importer.sizes import Sizes, probes, static_shape
from tuner.graphs.tensor import Shape

# An operator's function gets each input in the form that its annotation names, and else as it is.
_FORMS: dict[Any, Callable[..., Any]] = {Value: Draft.value, Ints: Draft.ints, np.ndarray: Draft.constant}
_FORMS |= {kind | None: form for kind, form in _FORMS.items()}
# A damaged node breaks an operator's function in any of these ways.
_FAULTS = (*ONNX_ERRORS, ArithmeticError, AttributeError, MemoryError)
_signature = cache(inspect.signature)


class Opaque(NamedTuple):
    """A value that the draft does not hold, with what is known of it."""

    code: int = 0  # in TensorProto.DataType
    shape: Shape | None = None


class Refusal(NamedTuple):
    kind: str
    place: str
    reason: str = ""  # none where the operator is unknown


Scope = MutableMapping[str, Operand | Opaque]


class Interpreter:
    """With fixed shapes it goes on after a node fails, so that `refusals` has every one that an output needs.

    With a range of batches, it stops at the first.
    """

    def __init__(self, model: Any, sizes: Sizes, tensors: Tensors, batch_sizes: range | None = None) -> None:
        self._model, self._tensors, self._batch_sizes = model, tensors, batch_sizes
        self._opsets = _opsets(model)
        self.draft = Draft(probes(batch_sizes) if batch_sizes else (1,), RULES)
        self._folder = Folder(self.draft)
        self.refusals: list[Refusal] = []
        self.scope: Scope = {}
        for each in sizes.inputs:
            self._declare(each, batch_sizes[0] if batch_sizes and each.name in sizes.batched else None)
        self._run_graph(model.graph, self.scope)

    def type_of(self, name: str) -> Opaque:
        return _described(self.scope.get(name, Opaque()))

    def _declare(self, given: Any, min_batch: int | None) -> None:
        code, shape = given.type.tensor_type.elem_type, static_shape(given.type)
        self.scope[given.name] = Opaque(code, shape)
        try:
            if code not in ONNX_DTYPES:
                what = f"{type_name(code)} values" if code else "no tensor"
                raise InputError(f"it holds {what}; export the model with float32, int64 or bool inputs")
            if shape is None:
                raise InputError("the file does not give its shape; export the model with one")
            self.scope[given.name] = self.draft.input(
                given.name, shape, ONNX_DTYPES[code], min_batch=min_batch
            )
        except InputError as error:
            self.refusals.append(Refusal("input", repr(given.name), str(error)))

    def _run_graph(self, graph: Any, scope: Scope) -> list[Operand | Opaque]:
        outputs = [each.name for each in graph.output]
        needed = _needed(graph.node, outputs)
        for tensor in (*graph.initializer, *graph.sparse_initializer):
            head = getattr(tensor, "values", tensor)
            try:
                self._bind(scope, head.name, self._tensors.array(tensor))
            except InputError as error:
                scope[head.name] = self._stand_in(Opaque(head.data_type, tuple(tensor.dims)))
                if head.name in needed:
                    self.refusals.append(Refusal("weight", repr(head.name), str(error)))
        for place, node in enumerate(graph.node):
            if self.refusals and self._batch_sizes:
                return []
            known = len(self.refusals)
            self._take(node, f"node {node.name!r}" if node.name else f"node {place}", scope, needed)
            if needed.isdisjoint(node.output):
                del self.refusals[known:]
        self.refusals += (Refusal("output", repr(n), "no node makes it") for n in outputs if n not in scope)
        return [scope.get(name, Opaque()) for name in outputs]

    def _take(self, node: Any, place: str, scope: Scope, needed: set[str]) -> None:
        kind, results = kind_of_node(node), []
        try:
            results = self._results(node, scope, self._opsets)
            if extra := needed.intersection(node.output[len(results) :]):
                raise InputError(f"its optional output {min(extra)!r} is not supported")
        except _FAULTS as error:
            is_ours = isinstance(error, InputError)
            self.refusals.append(
                Refusal(kind, place, str(error) if is_ours else f"not valid ({error!r:.200})")
            )
        for name, result in zip(node.output, results, strict=False):
            self._bind(scope, name, result)
        for name in node.output:
            if name and isinstance(scope.get(name, Opaque()), Opaque):
                scope[name] = self._stand_in(self._inferred(node, scope, name))

    def _results(self, node: Any, scope: Scope, opsets: dict[str, int]) -> list[Any]:
        kind = kind_of_node(node)
        if missing := [name for name in node.input if name and name not in scope]:
            raise InputError(f"no earlier node makes its input {missing[0]!r}")
        operands: list[Any] = [scope[name] if name else None for name in node.input]
        while operands and operands[-1] is None:
            operands.pop()
        if kind in ("Shape", "Size") and isinstance(operands[0], Opaque) and operands[0].shape is not None:
            operands = [np.broadcast_to(0, operands[0].shape)]
        if kind not in NEVER_FOLDED and can_fold(node, operands):
            folded = self._folder.fold(node, operands, opsets, must=kind not in OPERATORS)
            if folded is not None:
                return folded
        if kind not in OPERATORS and kind not in AS_FUNCTIONS and kind != "If":
            raise InputError("")
        if any(isinstance(each, Opaque) for each in operands):
            return [Opaque()] * len(node.output)  # whatever made that has been refused
        if kind == "If":
            return self._branch(node, operands[0], scope)
        if kind in OPERATORS:
            with suppress(UseDefinition):
                self.draft.opset = opsets.get("", 0)
                return self._call(OPERATORS[kind], node, operands)
        return self._run_definition(node, operands, opsets)

    def _call(self, function: Callable[..., Any], node: Any, operands: list[Any]) -> list[Any]:
        """Inputs go by position and attributes by name, so a parameter may be one or the other by opset."""
        signature = _signature(function)
        attributes = {each.name: self._attribute(each) for each in node.attribute}
        if unknown := attributes.keys() - signature.parameters.keys():
            raise InputError(f"its attribute {min(unknown)} is not supported")
        if "outputs" in signature.parameters:
            attributes["outputs"] = len(node.output)
        parameters = list(signature.parameters.values())[1:]
        for number, (parameter, operand) in enumerate(zip(parameters, operands, strict=False)):
            if operand is not None and parameter.annotation in _FORMS:
                operands[number] = _FORMS[parameter.annotation](self.draft, operand)
        try:
            signature.bind(self.draft, *operands, **attributes)
        except TypeError as error:
            raise InputError(f"its inputs and attributes are not a supported set ({error})") from None
        results = function(self.draft, *operands, **attributes)
        return list(results) if isinstance(results, list | tuple) else [results]

    def _attribute(self, attribute: Any) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self._tensors.array(value)
        return value.decode() if isinstance(value, bytes) else value

    def _branch(self, node: Any, condition: Operand, scope: Scope) -> list[Any]:
        if not isinstance(condition, np.ndarray):
            raise InputError("its condition depends on the data or on the batch's size")
        name = "then_branch" if condition.item() else "else_branch"
        return self._run_graph(helper.get_node_attr_value(node, name), ChainMap({}, scope))

    def _run_definition(self, node: Any, operands: list[Any], opsets: dict[str, int]) -> list[Any]:
        """Run the simpler nodes that ONNX defines an operator by."""
        schema: Any = onnx.defs.get_schema(node.op_type, opsets[""])
        if schema.has_function:
            body = schema.function_body
        else:
            types = [onnx.TypeProto() if each is None else _type(_described(each)) for each in operands]
            data = schema.get_context_dependent_function(
                node.SerializeToString(), [each.SerializeToString() for each in types]
            )
            body = onnx.FunctionProto.FromString(data)
        given = {
            name: each.default_value for name, each in schema.attributes.items() if each.default_value.type
        }
        given |= {each.name: each for each in node.attribute}
        scope: Scope = {name: x for name, x in zip(body.input, operands, strict=False) if x is not None}
        absent = set(body.input) - scope.keys()
        wanted = [inner for inner, outer in zip(body.output, node.output, strict=False) if outer]
        needed = _needed(body.node, wanted)
        for inner in (each for each in body.node if not needed.isdisjoint(each.output)):
            inner.input[:] = ["" if name in absent else name for name in inner.input]
            for attribute in [each for each in inner.attribute if each.ref_attr_name]:
                inner.attribute.remove(attribute)
                if attribute.ref_attr_name in given:
                    inner.attribute.append(given[attribute.ref_attr_name])
                    inner.attribute[-1].name = attribute.name
            try:
                scope.update(zip(inner.output, self._results(inner, scope, _opsets(body)), strict=False))
            except InputError as error:
                raise InputError(
                    f"the {inner.op_type} in its definition: {str(error) or 'unsupported'}"
                ) from None
        return [scope.get(name, Opaque()) for name in body.output]

    def _bind(self, scope: Scope, name: str, result: Any) -> None:
        scope[name] = result
        if isinstance(result, np.ndarray):
            self.draft.labels.setdefault(id(result), (name, result))

    def _stand_in(self, unknown: Opaque) -> Value | Opaque:
        """An input in the place of what failed, so that the nodes after it can be tried."""
        if unknown.shape is not None and unknown.code in ONNX_DTYPES:
            with suppress(InputError):
                name = f"\0stand-in {len(self.draft._inputs)}"
                self.draft.stand_ins.add(name)
                return self.draft.input(name, unknown.shape, ONNX_DTYPES[unknown.code])
        return unknown

    def _inferred(self, node: Any, scope: Scope, name: str) -> Opaque:
        """What ONNX knows of an output: from the node's operands, or else from the whole model."""
        found = None
        with suppress(*_FAULTS):
            given = {each: scope[each] for each in node.input if each}
            data = {
                each: onnx.numpy_helper.from_array(array, each)
                for each, array in given.items()
                if isinstance(array, np.ndarray) and array.size <= MAX_SHAPE_ELEMENTS
            }
            types = {each: _type(_described(operand)) for each, operand in given.items()}
            schema = onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain)
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)[name]
        if found is None or static_shape(found) is None:
            found = self._types.get(name, found)
        return Opaque() if found is None else Opaque(found.tensor_type.elem_type, static_shape(found))

    @cached_property
    def _types(self) -> dict[str, Any]:
        """Inference copies the whole model twice, so it gets none of the weights."""
        model, graph = self._model, self._model.graph
        tensors = [
            each
            if prod(each.dims[:32]) <= MAX_SHAPE_ELEMENTS
            else onnx.TensorProto(name=each.name, dims=each.dims, data_type=each.data_type)
            for each in graph.initializer
        ]
        with suppress(*_FAULTS):
            bare = helper.make_graph(
                graph.node, "", graph.input, graph.output, tensors, None, graph.value_info
            )
            light = helper.make_model(bare, opset_imports=model.opset_import, ir_version=model.ir_version)
            graph = onnx.shape_inference.infer_shapes(light, data_prop=True).graph
        return {each.name: each.type for each in (*graph.output, *graph.value_info)}


def _opsets(holder: Any) -> dict[str, int]:
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in holder.opset_import}


def _needed(nodes: Sequence[Any], outputs: Iterable[str]) -> set[str]:
    needed = set(outputs)
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            needed.update(filter(None, _reads(node)))
    return needed


def _reads(node: Any) -> Iterator[str]:
    yield from node.input
    for graph in subgraphs(node):
        yield from (each.name for each in graph.output)
        for inner in graph.node:
            yield from _reads(inner)


def _described(operand: Operand | Opaque) -> Opaque:
    if isinstance(operand, Value):
        return Opaque(
            next(code for code, name in ONNX_DTYPES.items() if name == operand.dtype), operand.shape
        )
    if isinstance(operand, np.ndarray | Varying):
        return Opaque(helper.np_dtype_to_tensor_dtype(operand.dtype), operand.shape)
    return operand


def _type(described: Opaque) -> Any:
    return helper.make_tensor_type_proto(described.code, described.shape)
