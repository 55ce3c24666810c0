"""Nodes whose operands are all constants, worked out by ONNX's reference evaluator."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, helper
from onnx.reference import ReferenceEvaluator

from tuner.graphs.errors import InputError
from tuner.graphs.importer.draft import Constant, Draft, Varying, varying
from tuner.graphs.importer.files import MAX_SHAPE_ELEMENTS

# A larger result is not worked out for each batch of a range. The graph computes it.
MAX_VARYING_ELEMENTS = 2**18
# A loop may never end, and a tensor may name a file.
_HOLDERS = (AttributeProto.GRAPH, AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR)
_RANDOM = ("Random", "Bernoulli", "Multinomial")
# In their own dtype their sums round differently from batch to batch, so that equal items would differ.
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")


def _old_squeeze(x: np.ndarray, axes: Sequence[int] = ()) -> np.ndarray:
    return np.squeeze(x, tuple(axes) or None)


def _old_hardmax(x: np.ndarray, axis: int = 1) -> np.ndarray:
    rows = x.reshape(prod(x.shape[:axis]), -1)
    return np.asarray(np.arange(rows.shape[1]) == rows.argmax(1, keepdims=True), x.dtype).reshape(x.shape)


# The evaluator takes several axes one after another, and knows only the newer Hardmax.
_BEFORE_OPSET_13: dict[str, Callable[..., np.ndarray]] = {
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Squeeze": _old_squeeze,
    "Hardmax": _old_hardmax,
}


def can_fold(node: Any, operands: Sequence[Any]) -> bool:
    return (
        node.domain in ("", "ai.onnx")
        and not node.op_type.startswith(_RANDOM)
        and all(each is None or isinstance(each, Constant) for each in operands)
        and not any(each.type in _HOLDERS for each in node.attribute)
    )


class Folder:
    """Every layer of a model does the same shape arithmetic, so evaluators and small results are kept."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._evaluators: dict[tuple[bytes, int], ReferenceEvaluator] = {}
        self._results: dict[object, list[np.ndarray]] = {}

    def fold(
        self, node: Any, operands: Sequence[Constant | None], opsets: dict[str, int], must: bool
    ) -> list[Constant] | None:
        """The node's results. Unless it `must` be folded, None where the graph had better compute them."""
        given = {f"x{number}": each for number, each in enumerate(operands) if each is not None}
        inputs = [f"x{number}" if each is not None else "" for number, each in enumerate(operands)]
        outputs = [f"y{number}" for number in range(len(node.output))]
        bare = NodeProto(op_type=node.op_type, input=inputs, output=outputs, attribute=node.attribute)
        columns = {name: self._draft.arrays_by_batch(each) for name, each in given.items()}
        count = len(self._draft.probes) if any(isinstance(each, Varying) for each in operands) else 1
        run = self._run_in_float64 if count > 1 and node.op_type in _PRODUCTS else self._run
        by_batch: list[list[np.ndarray]] = []
        for number in reversed(range(count)):
            try:
                results = run(bare, opsets[""], {name: each[number] for name, each in columns.items()})
            except Exception as error:  # it raises every kind
                if must:
                    raise InputError(f"it cannot be worked out for its constants ({error!r:.200})") from None
                return None
            if count > 1 and not must and any(each.size > MAX_VARYING_ELEMENTS for each in results):
                return None
            by_batch.insert(0, results)
        return [varying(each) for each in zip(*by_batch, strict=True)]

    def _run_in_float64(self, node: Any, opset: int, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        wide = {name: x if x.dtype.kind in "iu" else x.astype(np.float64) for name, x in feeds.items()}
        return [each.astype(feeds["x0"].dtype) for each in self._run(node, opset, wide)]

    def _run(self, node: Any, opset: int, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        if opset < 13 and node.op_type in _BEFORE_OPSET_13:
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            return [_BEFORE_OPSET_13[node.op_type](*feeds.values(), **attributes)]
        form, key = (node.SerializeToString(), opset), None
        if all(each.size <= MAX_SHAPE_ELEMENTS for each in feeds.values()):
            key = form, *((each.shape, each.dtype, each.tobytes()) for each in feeds.values())
            if key in self._results:
                return self._results[key]
        if form not in self._evaluators:
            # Given a bare node, the evaluator ignores `opsets` and takes the newest form of the operator.
            inputs, outputs = ([*map(helper.make_empty_tensor_value_info, n)] for n in (feeds, node.output))
            graph = helper.make_graph([node], "", inputs, outputs)
            self._evaluators[form] = ReferenceEvaluator(graph, {"": opset})
        with np.errstate(all="ignore"):
            results: Any = self._evaluators[form].run(None, feeds)
        if not all(isinstance(each, np.ndarray | np.generic) for each in results):
            raise TypeError("its result is no tensor")
        results = list(map(np.asarray, results))
        if key:
            self._results[key] = results
        return results
