"""Attention in cuDNN's fused engine. Nothing is tuned: the first config that builds is taken."""

from typing import Any

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.model.work import Attention
from tuner.graphs.tensor import Tensor
from tuner.providers.cudnn.library import calling, frontend
from tuner.providers.cudnn.lowering import empty_graph
from tuner.providers.cudnn.planner import Planner


class AttentionPlanner(Planner):
    def compile_attention(self, work: Attention) -> bytes:
        """The plan with its native code. UnsupportedError if cuDNN has no engine for it on this device."""
        with self._current(), calling("building fused attention"):
            graph = _graph(work, self._target)
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([frontend().heur_mode.A, frontend().heur_mode.FALLBACK])
            graph.check_support()
            graph.build_plans()
            return bytes(graph.serialize(as_bytes=True))


def _graph(work: Attention, target: dict[str, Any]) -> Any:
    """Uids follow the work's pointers. The scale is a part of the plan."""

    def data_type(tensor: Tensor) -> Any:
        return getattr(frontend().data_type, DTYPES[tensor.dtype].cudnn_name)

    graph = empty_graph(**target)
    *given, out = map(_regular, work.tensors)
    q, k, v, *mask = (graph.tensor(t.shape, t.strides, data_type(t), uid=n) for n, t in enumerate(given, 1))
    result, _ = graph.sdpa(
        q,
        k,
        v,
        generate_stats=False,
        attn_scale=float(work.scale),
        bias=mask[0] if mask else None,
        diagonal_band_right_bound=0 if work.causal else None,
    )
    result.set_dim(out.shape).set_stride(out.strides).set_data_type(data_type(out)).set_output(True)
    result.set_uid(len(work.tensors))
    return graph


def _regular(tensor: Tensor) -> Tensor:
    """cuDNN checks the alignment even of the strides that address nothing."""
    outer = sorted(range(3), key=lambda axis: (tensor.shape[axis] > 1, -tensor.strides[axis]))
    return tensor.canonical((*outer, 3))
