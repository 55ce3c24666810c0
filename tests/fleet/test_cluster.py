"""A real Ray on loopback, with two worker nodes. Their GPUs are only numbers that Ray schedules by."""

import json
import os
import signal
import socket
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests.commands import ROOT
from tests.fleet.scenes import CARD, ITEMS, WATCHED, replay_and_kill, run, tune_on_two_kinds
from tuner.errors import InputError, UnavailableError
from tuner.fleet.cluster import RayFleet
from tuner.fleet.connecting import private_ray
from tuner.measure.recording import SHIPPED_RECORDING
from tuner.result import TuneFailure

pytest.importorskip("ray")

STORE_BYTES = 80 * 2**20


@pytest.fixture
def cluster(folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    for name in ("RAY_ADDRESS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    with private_ray():
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=0, num_gpus=0, include_dashboard=False, object_store_memory=STORE_BYTES)
            cluster.kinds = {}
            for kind in "AB":
                monkeypatch.setenv("FLEET_TEST_KIND", kind)
                cluster.kinds[kind] = cluster.add_node(
                    num_cpus=1, num_gpus=1, object_store_memory=STORE_BYTES
                )
            assert cluster.address.startswith("127.0.0.1:")
            yield cluster
        finally:
            cluster.shutdown()


def test_a_killed_ray_worker_costs_only_the_problem_it_held(cluster, recording, folder):
    with closing(RayFleet(cluster.address, recording, WATCHED)) as fleet:
        assert fleet.slots == {recording.platform: 2}
        replay_and_kill(fleet, recording, folder, lambda agent, ray_worker, ordinal: ray_worker)


def test_a_mixed_cluster_tunes_for_each_kind_and_outlives_one(cluster):
    with closing(RayFleet(cluster.address, service=CARD)) as fleet:
        tune_on_two_kinds(fleet)
        cluster.remove_node(cluster.kinds["B"])
        results = run(fleet, ITEMS[:1], force=True)
    (lost,) = (r for r in results if isinstance(r, TuneFailure))
    assert "no node" in str(lost.error)
    assert [r.platform.device.name for r in results if r is not lost] == ["A"]


def test_the_command_starts_a_ray_and_needs_no_gpu(cli):
    (found,) = cli.json("tune", "--replay", SHIPPED_RECORDING, "--trials", 3, "--ray", "local")
    assert found["counts"]["replayed"] == len(found["results"]) > 1
    assert not cli.cache.exists()


def busy_ray_worker(parent):
    """A descendant of `parent` that is running a task, if there is one."""
    with suppress(OSError):
        if Path(f"/proc/{parent}/cmdline").read_bytes().startswith(b"ray::_task"):
            return parent
        lists = [path.read_text() for path in Path(f"/proc/{parent}/task").glob("*/children")]
        return next(filter(None, (busy_ray_worker(int(pid)) for pid in "".join(lists).split())), None)


def test_what_ray_says_of_a_lost_worker_stays_out_of_the_results(cli):
    with cli.start("tune", "--replay", SHIPPED_RECORDING, "--ray", "local", "--json") as command:
        assert command.stderr.readline().startswith("[1/")
        while not (worker := busy_ray_worker(command.pid)):
            assert command.poll() is None
        os.kill(worker, signal.SIGKILL)
        out, _ = command.communicate(timeout=240)
    (found,) = json.loads(out)
    assert found["counts"]["replayed"] == len(found["results"]) > 1


def test_an_address_where_nothing_listens_fails_at_once():
    with socket.socket() as reserved, private_ray():
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(UnavailableError, match="refused"):
            RayFleet(f"127.0.0.1:{reserved.getsockname()[1]}")


@pytest.mark.parametrize(
    "address", ["127.0.0.1", "127.0.0.1:port", "127.0.0.1:99999", "http://127.0.0.1:8265"]
)
def test_what_is_no_address_of_ray_is_bad_input(address):
    with private_ray(), pytest.raises(InputError, match="HOST:6379"):
        RayFleet(address)


@pytest.mark.usefixtures("cli")  # for its handler of SIGINT
def test_ctrl_c_lets_a_local_ray_finish_starting_and_then_stops_it(recording, monkeypatch):
    with private_ray():
        import ray
    init, started = ray.init, []

    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        started.append(init(*arguments, **options))

    monkeypatch.setattr(ray, "init", interrupted)
    with pytest.raises(KeyboardInterrupt):
        RayFleet("local", recording)
    assert started and not ray.is_initialized()


@pytest.mark.gpu
def test_a_local_ray_fills_the_cache_that_run_reads(cli):
    problems = ("conv n=2 c=16 h=14 w=14 k=16 r=3 s=3 pad=1", "matmul m=128 n=64 k=64")
    kinds = cli.json("tune", *problems, "--ray", "local", "--budget", 0.1, gpu=True)
    assert {kind["counts"]["searched"] for kind in kinds} == {2}
    assert cli.json("run", *problems, "--require-cached", gpu=True)["counts"]["ran"] == 2
