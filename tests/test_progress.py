"""Real processes that search a recording, slowed down by a sleep where a GPU would take time."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.cache.samples import entry
from tests.commands import ROOT
from tests.search.synthetic import record
from tuner.cache import Cache
from tuner.measure.recording import write_recording
from tuner.tuning import progress

# A wait counts as long sooner here, which keeps the tests quick.
PREAMBLE = """
import signal, sys, time
import tuner, tuner.settings
from tests.cache.samples import entry
from tests.search.synthetic import conv_graph
from tuner.measure.replay import ReplayRunner
from tuner.search.importing import import_optuna
from tuner.tuning import progress

signal.signal(signal.SIGINT, signal.default_int_handler)
import_optuna()
progress._LONG_S, pause_s, finals = 0.5, 0.4, ReplayRunner.finals
ReplayRunner.finals = lambda *arguments: time.sleep(pause_s) or finals(*arguments)

def search(times=3):
    for _ in range(times):
        tuner.tune(conv_graph(), trials=3, name="layer", replay=sys.argv[1])
"""
CLOSING = r"cudnn-tuner: replayed 3 problems in \d+\.\d s: \d\.\d\dx as fast as the heuristics' first choice"


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "recording.json.gz"
    write_recording(path, record())

    def started(script, stderr=subprocess.PIPE, **variables):
        command = [sys.executable, "-c", PREAMBLE + script, path]
        env = os.environ | {"TERM": "xterm", "CUDNN_TUNER_PROGRESS": "1"} | variables
        return subprocess.Popen(command, cwd=ROOT, env=env, text=True, stdout=subprocess.PIPE, stderr=stderr)

    return started


def finished(process):
    out, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return out, errors


def test_short_searches_back_to_back_are_one_wait_with_a_few_plain_lines(start):
    script = "search(); assert 'rich' not in sys.modules"
    out, errors = finished(start(script))
    *lines, closing = errors.splitlines()
    assert not out
    assert 1 <= len(lines) <= 4
    assert all(re.fullmatch(r"cudnn-tuner: \w+ \(\d done, \d+ s\) layer", line) for line in lines)
    assert re.match(CLOSING, closing)


def test_a_short_wait_another_rank_and_the_settings_are_silent_but_logged(start):
    script = """
import logging, os
logging.basicConfig(stream=sys.stdout)
logging.getLogger("tuner").setLevel(logging.INFO)
tuner.configure(progress=False); search(2)
os.environ["CUDNN_TUNER_PROGRESS"] = "0"; tuner.configure(reset=True); search(2)
os.environ["RANK"] = "1"; tuner.configure(progress=True); search(2)
del os.environ["RANK"]; progress._LONG_S = 30; search(1)
"""
    out, errors = finished(start(script))
    assert not errors
    assert out.count("INFO:tuner:replayed layer: ") == 7


def test_ctrl_c_erases_the_bar_and_says_what_finished(start):
    screen, device = pty.openpty()
    script = """
search(1); print(flush=True); pause_s = 100
try: search(1)
except KeyboardInterrupt: print("stopped")
"""
    process = start(script, stderr=device)
    os.close(device)
    process.stdout.readline()
    drawn = b""
    while drawn.count(b"1 done") < 2:
        drawn += os.read(screen, 4096)
    process.send_signal(signal.SIGINT)
    with suppress(OSError):  # how Linux says that the other end has closed
        while chunk := os.read(screen, 4096):
            drawn += chunk
    os.close(screen)
    assert finished(process)[0] == "stopped\n"
    assert drawn.count(b"\n") == 1
    assert drawn.rpartition(b"\x1b[2K")[2].startswith(b"cudnn-tuner: interrupted; replayed layer in ")
    assert b"\x1b[?25l" not in drawn  # hides the cursor


def test_a_notebook_gets_a_bar_without_cursor_controls(start):
    script = """
import io
sys.stderr = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
search(); time.sleep(2)
print(ascii(sys.stderr.getvalue()))
"""
    shown = finished(start(script))[0]
    assert r"\rcudnn-tuner: replaying " in shown
    assert "[2K" not in shown
    assert re.match(CLOSING, shown.rpartition(r"\r")[2])


def test_a_broken_closed_or_absent_standard_error_changes_nothing(start):
    reader, writer = os.pipe()
    os.close(reader)
    script = """
def wait():
    with progress.step(tuner.settings.current(), last=True):
        search(2)
wait(); kept, sys.stderr = sys.stderr, None
wait(); sys.stderr = open("/dev/null", "w"); sys.stderr.close()
wait(); sys.stderr = kept
print("done")
"""
    process = start(script, stderr=writer)
    os.close(writer)
    assert finished(process)[0] == "done\n"


def test_a_wait_for_another_process_is_shown(start, private_cache):
    script = """
from tuner.cache import open_cache
from tuner.tuning import live
settings = tuner.settings.current()
with live.claimed(open_cache(settings), entry().key, settings, "layer"): pass
"""
    with Cache(private_cache).lock(entry().key):
        process = start(script)
        assert process.stderr.readline().endswith("waiting for another process or thread to tune layer\n")
    assert finished(process)[1].endswith("nothing was tuned here\n")


@pytest.mark.parametrize("rank", [0, 1])
def test_an_initialised_process_group_overrules_the_variables(rank, monkeypatch):
    distributed = pytest.importorskip("torch.distributed")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    monkeypatch.setenv("RANK", str(1 - rank))
    distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
    try:
        assert progress._is_first_rank() == (rank == 0)
    finally:
        distributed.destroy_process_group()
