"""Workspaces. All plans on a thread and stream share one, since they run one after another."""

import threading
import weakref

from tuner.runtime.allocators import Allocator, Block


class Workspace:
    def __init__(self, allocator: Allocator, ordinal: int, stream: int) -> None:
        self.allocator = allocator
        self._ordinal, self._stream = ordinal, stream
        self.block = Block(allocator, 0, ordinal)

    def grow(self, size_bytes: int) -> Block:
        # The old block goes first, so that the two need not fit together.
        self.block = Block(self.allocator, 0, self._ordinal)
        self.block = Block(self.allocator, size_bytes, self._ordinal, self._stream)
        return self.block


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.workspaces: weakref.WeakValueDictionary[tuple[int, int, int], Workspace]
        self.workspaces = weakref.WeakValueDictionary()


_local = _PerThread()


def shared_workspace(allocator: Allocator, ordinal: int, stream: int) -> Workspace:
    """It is freed with the last plan that holds it."""
    key = (id(allocator), ordinal, stream)
    return _local.workspaces.setdefault(key, Workspace(allocator, ordinal, stream))
