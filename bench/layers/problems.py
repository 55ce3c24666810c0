"""The problems of a layer benchmark, from its command line."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tuner.graphs.describe import describe
from tuner.graphs.formulations.sketch import aligned
from tuner.graphs.operations import matmul_problem
from tuner.graphs.problem import Problem
from tuner.graphs.readers import read_workloads
from tuner.graphs.tensor import channels_last, packed
from tuner.graphs.workload import Defaults, Item, merged


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workloads", nargs="+", metavar="WORKLOAD")
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--layout", default="nhwc")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--direction", default="fprop")
    parser.add_argument("--allow-tf32", action="store_true")
    parser.add_argument(
        "--tokens",
        type=counts,
        metavar="N,N",
        help="only the aligned linear layers, at these numbers of rows",
    )
    parser.add_argument("--only", choices=KINDS, help="only the problems of this kind")
    parser.add_argument("--sample", type=count, metavar="N", help="N problems, evenly spread")
    parser.add_argument(
        "--slice", type=_slice, default="1/1", metavar="I/N", help="every Nth problem, from the Ith"
    )


def chosen(arguments: argparse.Namespace) -> list[tuple[str, Item]]:
    """Each with the name of its workload."""
    defaults = Defaults(arguments.dtype, arguments.layout, arguments.batch, arguments.direction)
    items = [
        (Path(source).stem if "=" not in source else "others", item)
        for source in arguments.workloads
        for item in read_workloads([source], defaults)
    ]
    if arguments.tokens:
        resized = (each for _, item in items for each in at_tokens(item, arguments.tokens))
        items = [("linear layers", item) for item in merged(resized)]
    if arguments.only:
        items = [pair for pair in items if arguments.only in kinds_of(pair[1].problem)]
    if (size := arguments.sample) and size < len(items):
        items = [items[(2 * n + 1) * len(items) // (2 * size)] for n in range(size)]
    return items[arguments.slice]


KINDS = ("channels-last", "channels-first", "grouped", "depthwise", "depthwise-3d", "matmul")


def kinds_of(problem: Problem) -> list[str]:
    """A grouped layer has several channels in a group, and a depthwise one has one."""
    if problem.conv is None:
        return ["matmul"]
    depthwise = problem.conv.groups > 1 and problem.w.shape[1] == 1
    applies = {
        "channels-last": problem.layout == channels_last(problem.out.rank),
        "channels-first": problem.layout != channels_last(problem.out.rank),
        "grouped": problem.conv.groups > 1 and not depthwise,
        "depthwise": depthwise,
        "depthwise-3d": depthwise and problem.out.rank == 5,
    }
    return [kind for kind in applies if applies[kind]]


def row_of(workload: str, item: Item) -> dict[str, Any]:
    problem = item.problem
    names = {"workload": workload, "name": item.name, "problem": describe(problem), "key": problem.key[:16]}
    return names | {"count": item.count, "kinds": kinds_of(problem)}


def at_tokens(item: Item, numbers: list[int]) -> Iterator[Item]:
    b = item.problem.b
    if item.problem.op == "matmul" and b.rank == 2 and all(aligned(n, b.dtype) == n for n in b.shape):
        for tokens in numbers:
            yield Item(f"{item.name}@{tokens}", matmul_problem(packed((tokens, b.shape[0]), b.dtype), b))


def count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def counts(text: str) -> list[int]:
    return [count(each) for each in text.split(",")]


def _slice(text: str) -> slice:
    number, _, parts = text.partition("/")
    if not (number.isdigit() and parts.isdigit() and 1 <= int(number) <= int(parts)):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N")
    return slice(int(number) - 1, None, int(parts))
