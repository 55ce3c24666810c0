"""What has been read of one source so far, what was left out of it, and the limits on both."""

from collections import Counter
from collections.abc import Callable, Iterable
from math import prod
from typing import Any

from tuner.graphs.arguments import MAX_INTEGER
from tuner.graphs.errors import InputError
from tuner.graphs.problem import AnyProblem
from tuner.graphs.workload import Defaults, Item

MAX_TEXT_BYTES = 256 * 2**20
MAX_MODEL_BYTES = 2**31  # all that protobuf can hold
MAX_PROBLEMS = 500_000
MAX_NESTING = 32
MAX_AXES = 8
_KINDS_SHOWN = 6

NO_PRODUCT = "no convolution or matmul"
NOT_READ = "products that are not read"
BAD_DTYPE = "unsupported dtype"


class Unsupported(InputError):
    """An entry that is valid but cannot be tuned. A file goes on without it, and says so."""

    def __init__(self, message: str, reason: str, kind: str) -> None:
        super().__init__(message)
        self.reason, self.kind = reason, kind


class Reading:
    """`unit` is what the source consists of, such as "line" or "node"."""

    def __init__(self, name: str, defaults: Defaults) -> None:
        self.name, self.defaults, self.unit = name, defaults, "line"
        self.included = ""  # the name of the file being read, where the source includes others
        self._items: dict[AnyProblem, Item] = {}
        self._skipped: dict[str, tuple[object, Counter[str]]] = {}
        self._remarks: dict[str, None] = {}

    def __contains__(self, problem: AnyProblem) -> bool:
        return problem in self._items

    def take(self, place: object, parse: Callable[..., Iterable[Item]], *arguments: Any) -> None:
        """Add what `parse(*arguments)` finds at `place`, which any error names."""
        try:
            for item in parse(*arguments):
                self.add(item)
        except Unsupported as entry:
            self.skip(place, entry.reason, entry.kind)
        except InputError as error:
            raise InputError(f"{self.unit} {place}: {error}") from None

    def add(self, item: Item) -> None:
        known = len(self._items)
        first = self._items.setdefault(item.problem, item)
        if len(self._items) > known:
            _check_size(item.problem)
            check_count(len(self._items))
        else:
            self._items[item.problem] = Item(first.name, first.problem, first.count + item.count)

    def skip(self, place: object, reason: str, kind: str = "") -> None:
        if reason not in self._skipped:
            self._skipped[reason] = f"{place} of {self.included}" if self.included else place, Counter()
        self._skipped[reason][1][kind[:40]] += 1

    def remark(self, text: str) -> None:
        """Tell the user, once, how something was taken."""
        self._remarks[text] = None

    @property
    def items(self) -> list[Item]:
        return list(self._items.values())

    @property
    def warnings(self) -> list[str]:
        return [*(self._skipped_text(reason) for reason in self._skipped), *self._remarks]

    def _skipped_text(self, reason: str) -> str:
        first, kinds = self._skipped[reason]
        total = kinds.total()
        named = [f"{count:,} {kind}" for kind, count in kinds.most_common() if kind]
        shown = ", ".join(named[:_KINDS_SHOWN] + ["..."] * (len(named) > _KINDS_SHOWN))
        what = f"{self.unit} {first}" if total == 1 else f"the first is {self.unit} {first}"
        unit = self.unit if total == 1 else self.unit.replace("entry", "entrie") + "s"
        return f"skipped {total:,} {unit}: {reason} ({shown + '; ' if shown else ''}{what})"


def check_count(problems: int) -> None:
    if problems > MAX_PROBLEMS:
        raise InputError(f"a workload may have at most {MAX_PROBLEMS:,} distinct problems; split it")


def check_axes(axes: int) -> None:
    if axes > MAX_AXES:
        raise InputError(f"a tensor may have at most {MAX_AXES} axes, not {axes:,}")


def _check_size(problem: AnyProblem) -> None:
    check_axes(problem.out.rank)
    for tensor in (*problem.inputs[:2], problem.out):
        if max(prod(tensor.shape), *tensor.strides) > MAX_INTEGER:
            raise InputError(
                f"a tensor of shape {tensor.shape} is too large: it must hold below 2**63 elements"
            )
