"""What a fleet must do, whether it is local or Ray's."""

import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from tests.cache.samples import conv, matmul
from tuner.cache import open_cache
from tuner.fleet.spreading import spread
from tuner.graphs.workload import Item
from tuner.settings import current

WATCHED, CARD = "tests.fleet.agents:Watched", "tests.fleet.agents:Card"
ITEMS = [Item("conv", conv()), Item("small", matmul(8)), Item("large", matmul(64))]


def run(fleet, items, **options):
    work = {platform: {current().limits: items} for platform in fleet.slots}
    return [result for _, result in spread(fleet, work, current(), **options)]


def holder(folder):
    """The agent that waits in the job "held": its process, its parent and its ordinal."""
    deadline_s = time.monotonic() + 90
    while not (folder / "holder").exists():
        assert time.monotonic() < deadline_s
        time.sleep(0.02)
    return [int(word) for word in (folder / "holder").read_text().split()]


def replay_and_kill(fleet, recording, folder, victim):
    """`victim` picks the process to kill from what `holder` gives."""
    items = [replace(item, name="held" if n == 1 else f"p{n}") for n, item in enumerate(recording.items)]
    with ThreadPoolExecutor() as threads:
        killing = threads.submit(lambda: os.kill(victim(*holder(folder)), signal.SIGKILL))
        results = run(fleet, items, replaying=True, trials=5)
        killing.result()
    assert {r.name: r.source for r in results} == {item.name: "replayed" for item in items}
    started = [line.split() for line in (folder / "log").read_text().splitlines()]
    assert Counter(name for name, _ in started) == {item.name: 1 + (item.name == "held") for item in items}
    assert len({pid for _, pid in started}) >= 2
    assert list(current().cache.iterdir()) == []


def tune_on_two_kinds(fleet):
    expected = sorted((kind, item.name) for kind in "AB" for item in ITEMS)
    for source in ("searched", "cached"):
        results = run(fleet, ITEMS)
        assert sorted((r.platform.device.name, r.name) for r in results) == expected
        assert {r.source for r in results} == {source}
    entries = list(open_cache(current()).entries())
    assert sorted((e.key.platform.device.name, e.name) for e in entries) == expected
    assert all(e.winner.reason == e.key.platform.device.name for e in entries)
