import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import tuner
from tuner.measure.worker import Worker, WorkerDiedError, WorkerTimeoutError

SERVICE = "tests.measure.services:Unruly"
ROOT = Path(__file__).parents[2]


@pytest.fixture
def worker():
    worker = Worker(SERVICE, 40)
    yield worker
    worker.stop()


def answer(worker):
    return worker.call("add", 2, returns=int, timeout_s=30)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_one_process_serves_many_calls_even_after_its_starting_thread_ends(worker):
    thread = threading.Thread(target=worker.start)
    thread.start()
    thread.join()
    pid = worker.pid
    assert [answer(worker), answer(worker), worker.pid] == [42, 42, pid]
    assert pid != os.getpid()


def test_a_crash_is_reported_and_the_next_call_works(worker):
    with pytest.raises(WorkerDiedError, match="SIGABRT: last words"):
        worker.call("abort", timeout_s=30)
    assert answer(worker) == 42


def test_a_hung_worker_is_killed_and_the_next_call_works(worker):
    worker.start()
    pid = worker.pid
    with pytest.raises(WorkerTimeoutError):
        worker.call("sleep", 60, timeout_s=0.2)
    assert not is_running(pid)
    assert answer(worker) == 42


def test_exceptions_cross_as_ours(worker):
    with pytest.raises(tuner.CudaError) as caught:
        worker.call("fail", True, timeout_s=30)
    assert (caught.value.call, caught.value.status) == ("cuInit", "CUDA_ERROR_UNKNOWN")
    with pytest.raises(tuner.WorkerError, match="KeyError"):
        worker.call("fail", False, timeout_s=30)


def test_a_service_that_cannot_be_imported_is_named():
    with pytest.raises(tuner.UnavailableError, match="no_such_module"):
        Worker("no_such_module:Thing").start()


def test_it_serves_a_script_without_a_main_guard_and_dies_with_it_while_hung(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, sys, time\n"
        f"sys.path.insert(0, {str(ROOT)!r})\n"
        "from tuner.measure.worker import Worker\n"
        f"worker = Worker({SERVICE!r}, 40)\n"
        "total = worker.call('add', 2, returns=int, timeout_s=30)\n"
        "if not (child := os.fork()):\n"  # a forked child that lives on must not keep the worker alive
        "    time.sleep(60)\n"
        "    os._exit(0)\n"
        "print(total, worker.pid, child, flush=True)\n"
        "worker.call('sleep', 60, timeout_s=60)\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as parent:
        total, pid, child = map(int, parent.stdout.readline().split())
        time.sleep(0.2)
        assert total == 42 and is_running(pid)
        parent.kill()
    deadline = time.monotonic() + 20
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    survived = is_running(pid)
    os.kill(child, signal.SIGKILL)
    assert not survived


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_daemon_process_gets_a_worker_of_its_own(worker):
    worker.start()
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    daemon = context.Process(target=lambda: results.put((answer(worker), worker.pid)), daemon=True)
    daemon.start()
    total, pid = results.get(timeout=60)
    daemon.join()
    assert (total, answer(worker)) == (42, 42)
    assert pid != worker.pid
