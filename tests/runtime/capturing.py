"""Driving a table of replays without a GPU."""

from tuner.runtime.cached_graphs import CachedGraph


class Token:
    """The policy never looks inside a graph."""

    def launch(self, stream):
        raise AssertionError("the policy launches nothing")


def captures(table, keys):
    count = 0
    for key in keys:
        if key in table.ready:
            table.ready[key].used = True
        elif table.is_due(key):
            table.add(key, CachedGraph(Token(), []))
            count += 1
    return count
