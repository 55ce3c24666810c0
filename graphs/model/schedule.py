"""A graph of many operations as the tasks that compute it, with a place in the arena for every buffer."""

from collections.abc import Callable

from tuner.graphs.core import GraphCore
from tuner.graphs.errors import InputError
from tuner.graphs.model.flow import Notes
from tuner.graphs.model.fusing import fused
from tuner.graphs.model.gates import gated
from tuner.graphs.model.lowering import lower
from tuner.graphs.model.projections import merged
from tuner.graphs.model.simplifying import simplified
from tuner.graphs.model.tasks import Schedule, Task, Tasks
from tuner.graphs.model.version1.schedule import first_schedule
from tuner.graphs.model.work import Attention, Kernel

__all__ = ["Kernel", "Schedule", "Task", "schedule"]


def _fuses_anywhere(work: Attention) -> bool:
    return work.objection() is None


def schedule(
    graph: GraphCore, fuses: Callable[[Attention], bool] = _fuses_anywhere, version: int = 2
) -> Schedule:
    """The schedule for the shapes that the graph declares, which are those of its largest batch.

    `fuses` says whether cuDNN's fused engine runs an attention. `version` is that of the saved model whose
    plans are to serve: 1 gives the first release's tasks for the graphs that it could express.
    """
    if not graph.output_names:
        raise InputError("the graph has no output; name its result with output(name, value)")
    document = graph._document()
    if version == document.version == 1:
        return first_schedule(graph)
    notes, tasks = Notes(), Tasks(graph)
    flow = fused(simplified(document, graph._tensors(), fuses, notes), notes)
    lower(merged(gated(flow)), tasks, fuses)
    return tasks.scheduled(notes.sentences())
