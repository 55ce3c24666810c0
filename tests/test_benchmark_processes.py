"""The benchmarks of whole models rely on these to keep their figures when one model fails."""

import os
import subprocess
import time
from functools import partial

import pytest

from bench.models.processes import ask_all, remotes


class Worker:
    def __init__(self, fate):
        if fate == "is not made":
            raise MemoryError("too large")
        self.fate, self.calls = fate, 0

    def work(self):
        if self.fate == "crashes":
            os._exit(1)
        if self.fate == "raises":
            raise ValueError("no such layer")
        time.sleep(600 * (self.fate == "hangs"))
        self.calls += 1
        return self.calls

    def pid(self):
        return os.getpid()

    def start_a_child(self):
        self.child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        return self.child.pid


def test_those_that_fail_are_named_and_cost_the_others_nothing(capsys):
    fates = ["hangs", "crashes", "raises", "is not made", "works"]
    with remotes([partial(Worker, fate) for fate in fates]) as started:
        team = dict(zip(fates, started, strict=True))
        pids = ask_all(team, "pid")
        assert ask_all(team, "work", jobs=2, limit_s=3) == {"works": 1}
        said = capsys.readouterr().out
        assert all(f"{fate}: work failed" in said for fate in fates[:-1])
        assert "no such layer" in said and "too large" in said
        assert team["works"].ask("work") == 2
    assert len({*pids.values(), os.getpid()}) == 5
    for pid in pids.values():
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_compilers_can_be_left_the_spare_cores_while_their_owner_keeps_its_share():
    with remotes([partial(Worker, "works")]) as (remote,):
        pids = remote.ask("pid"), remote.ask("start_a_child")
        remote.idle_its_children()
        assert list(map(os.sched_getscheduler, pids)) == [os.sched_getscheduler(0), os.SCHED_IDLE]
