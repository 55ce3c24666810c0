"""The launches in a captured graph, as plain values."""

import ctypes
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NamedTuple

from tuner.cuda.driver import call, driver

WORD_BYTES = 8

_ATTRIBUTE_BYTES = 12  # a cluster's three sizes, and the start of a window
_ATTRIBUTES = (
    "ACCESS_POLICY_WINDOW",
    "CLUSTER_DIMENSION",
    "CLUSTER_SCHEDULING_POLICY_PREFERENCE",
    "COOPERATIVE",
    "MEM_SYNC_DOMAIN",
    "PREFERRED_SHARED_MEMORY_CARVEOUT",
    "PRIORITY",
)
BUFFER_POINTER, BUFFER_SIZE, END = 1, 2, 0  # the keys in a launch's `extra`


class UnreadableError(Exception):
    """A graph is more than kernels and fills, one after another."""


class Kernel(NamedTuple):
    function: int
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_memory_bytes: int
    attributes: tuple[tuple[str, bytes], ...]  # those that are not zero
    offsets: tuple[int, ...] | None  # of each argument, unless all were given as one buffer
    size_bytes: int  # of all the arguments


class Fill(NamedTuple):
    value: int
    item_bytes: int
    items: int


class Node(NamedTuple):
    work: Kernel | Fill
    words: tuple[int, ...]  # a kernel's arguments, or a fill's address
    overlaps: bool  # whether it may start before the kernel before it has ended


def nodes_of(graph: Any) -> list[Node]:
    handles = call("cuGraphGetNodes", graph, call("cuGraphGetNodes", graph)[1])[0]
    kinds, nodes = driver().CUgraphNodeType, []
    readers: dict[Any, Callable[[Any], tuple[Kernel | Fill, tuple[int, ...]]]] = {
        kinds.CU_GRAPH_NODE_TYPE_KERNEL: _kernel,
        kinds.CU_GRAPH_NODE_TYPE_MEMSET: _fill,
    }
    for place, handle in enumerate(handles):
        if not (read := readers.get(kind := call("cuGraphNodeGetType", handle))):
            raise UnreadableError(kind.name)
        nodes.append(Node(*read(handle), _overlaps(handle, handles[:place][-1:])))
    return nodes


def _overlaps(handle: Any, before: list[Any]) -> bool:
    name = "cuGraphNodeGetDependencies"
    name += "_v2" * hasattr(driver(), f"{name}_v2")  # in CUDA 12
    sources, edges, found = call(name, handle, 2)
    if list(map(int, sources[:found])) != list(map(int, before)):
        raise UnreadableError("it has branches")
    return bool(found and edges[0].type)


def _kernel(handle: Any) -> tuple[Kernel, tuple[int, ...]]:
    launch = call("cuGraphKernelNodeGetParams", handle)
    function = launch.func if int(launch.func) else call("cuKernelGetFunction", launch.kern)
    offsets, buffer = (
        _arguments(function, launch.kernelParams) if launch.kernelParams else _extra(launch.extra)
    )
    kernel = Kernel(
        int(function),
        (launch.gridDimX, launch.gridDimY, launch.gridDimZ),
        (launch.blockDimX, launch.blockDimY, launch.blockDimZ),
        launch.sharedMemBytes,
        tuple(_attributes(handle)),
        offsets,
        len(buffer),
    )
    return kernel, tuple(memoryview(buffer + bytes(-len(buffer) % WORD_BYTES)).cast("Q"))


def _arguments(function: Any, addresses: int) -> tuple[tuple[int, ...], bytes]:
    offsets, buffer = [], b""
    for number in count():
        past_the_last, offset, size_bytes = driver().cuFuncGetParamInfo(function, number)
        if past_the_last:
            break
        offsets.append(offset)
        buffer = buffer.ljust(offset, b"\0") + ctypes.string_at(_word(addresses, number), size_bytes)
    if not offsets:
        raise UnreadableError("a kernel's arguments are not described")
    return tuple(offsets), buffer


def _extra(address: int) -> tuple[None, bytes]:
    given: dict[int, int] = {}
    while address and len(given) <= 2 and (key := _word(address, 0)) != END:
        given[key], address = _word(address, 1), address + 2 * WORD_BYTES
    if given.keys() != {BUFFER_POINTER, BUFFER_SIZE}:
        raise UnreadableError("a kernel's arguments are not one buffer")
    return None, ctypes.string_at(given[BUFFER_POINTER], _word(given[BUFFER_SIZE], 0))


def _word(address: int, number: int) -> int:
    return ctypes.c_uint64.from_address(address + number * WORD_BYTES).value


def _attributes(handle: Any) -> Iterator[tuple[str, bytes]]:
    for name in _ATTRIBUTES:
        code = getattr(driver().CUkernelNodeAttrID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        unknown, value = driver().cuGraphKernelNodeGetAttribute(handle, code)
        if not unknown and any(raw := ctypes.string_at(value.getPtr(), _ATTRIBUTE_BYTES)):
            yield name, raw


def _fill(handle: Any) -> tuple[Fill, tuple[int, ...]]:
    fill = call("cuGraphMemsetNodeGetParams", handle)
    if fill.height != 1:
        raise UnreadableError("a fill has several rows")
    return Fill(fill.value, fill.elementSize, fill.width), (int(fill.dst),)
