"""Workspaces. They come from the caller's own array library, so its pool sees and orders them."""

import threading
from typing import Any, NamedTuple

from tuner.backend.driver import call, on_device
from tuner.runtime.arrays import Library

_MOST_STREAMS = 32


class Block(NamedTuple):
    pointer: int
    size_bytes: int
    owner: Any


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.blocks: dict[tuple[Library, int, int], Block] = {}


_local = _PerThread()
_captured_blocks: dict[tuple[int, int, int], Block] = {}
_captured: dict[int, object] = {}


def allocate(library: Library, size_bytes: int, ordinal: int) -> Block:
    with on_device(ordinal):
        owner = library.empty((-(-size_bytes // 4),), (1,), "float32", ordinal)
    return Block(library.pointer(owner), size_bytes, owner)


def stream_workspace(library: Library, size_bytes: int, ordinal: int, stream: int) -> int:
    """A workspace that all plans on this thread and stream share, since they run one after another."""
    blocks, key = _local.blocks, (library, ordinal, stream)
    block = blocks.get(key)
    if block is None or block.size_bytes < size_bytes:
        del block
        blocks.pop(key, None)
        if len(blocks) >= _MOST_STREAMS:
            del blocks[next(iter(blocks))]
        block = blocks[key] = allocate(library, size_bytes, ordinal)
    return block.pointer


def captured_workspace(library: Library, size_bytes: int, ordinal: int, stream: int) -> int:
    """A workspace for the capture in progress on `stream`. It never moves, and no other graph gets it."""
    key = (int(call("cuStreamGetCaptureInfo", stream)[1]), stream, threading.get_ident())
    block = _captured_blocks.get(key)
    if block is None or block.size_bytes < size_bytes:
        block = _captured_blocks[key] = allocate(library, size_bytes, ordinal)
        keep_for_captures(block)
    return block.pointer


def keep_for_captures(thing: object) -> None:
    """Keep something alive for good, as a graph that the user captured refers to it."""
    _captured[id(thing)] = thing
