import os
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from tests.cache.samples import conv
from tests.fleet.scenes import CARD, ITEMS, WATCHED, holder, replay_and_kill, run, tune_on_two_kinds
from tuner.cli.results import Results, results_json, say_results
from tuner.errors import InputError, UnavailableError, WorkerError
from tuner.fleet.agent import Job
from tuner.fleet.devices import LocalFleet
from tuner.measure.recording import SHIPPED_RECORDING
from tuner.result import TuneFailure
from tuner.settings import current


def test_a_killed_agent_whose_gpu_stays_lost_costs_one_retry(recording, folder):
    def victim(agent, parent, ordinal):
        (folder / f"broken{ordinal}").touch()
        return agent

    with closing(LocalFleet([0, 1], recording, WATCHED)) as fleet, pytest.warns(RuntimeWarning) as caught:
        replay_and_kill(fleet, recording, folder, victim)
        deadline_s = time.monotonic() + 60  # the agent is started again meanwhile
        while not any("fell off the bus" in str(each.message) for each in caught):
            assert time.monotonic() < deadline_s
            time.sleep(0.05)


def test_a_problem_that_kills_every_agent_fails_alone(recording, folder):
    first, second, *_ = recording.items
    items = [replace(first, name="fatal"), replace(first, name="absent", problem=conv()), second]
    with closing(LocalFleet([0], recording, WATCHED)) as fleet, pytest.warns(match="GPU 0 lost fatal"):
        fatal, absent, sound = run(fleet, items, replaying=True, trials=3)
    assert isinstance(fatal.error, WorkerError) and isinstance(absent.error, InputError)
    assert sound.source == "replayed"
    log = (folder / "log").read_text()
    assert (log.count("fatal"), log.count("absent")) == (3, 1)


def test_a_gpu_that_starts_but_tunes_nothing_costs_no_problem(recording, folder):
    (folder / "full0").touch()
    (folder / "slow").touch()
    items = [replace(item, name=f"p{n}") for n, item in enumerate(recording.items[:3])]
    with closing(LocalFleet([0, 1], recording, WATCHED)) as fleet, pytest.warns(match="GPU 0 .* has it all"):
        results = run(fleet, items, replaying=True, trials=3)
    assert [type(result).__name__ for result in results] == ["TuneResult"] * 3


def test_with_no_gpu_left_the_problems_fail_and_nothing_hangs(recording, folder):
    items = [replace(recording.items[0], name="fatal"), recording.items[1]]
    with (
        closing(LocalFleet([0], recording, WATCHED)) as fleet,
        pytest.warns(match="without GPU 0|GPU 0 lost"),
    ):
        (folder / "broken0").touch()
        results = run(fleet, items, replaying=True, trials=3)
    assert [isinstance(r, TuneFailure) and "is left" in str(r.error) for r in results] == [True, True]
    with pytest.raises(UnavailableError, match="GPU 0: it fell off the bus"):
        LocalFleet([0], recording, WATCHED)


def test_closing_ends_a_busy_agent(recording, folder):
    with closing(LocalFleet([0], recording, WATCHED)) as fleet:
        fleet.submit(recording.platform, Job(replace(recording.items[0], name="held"), current().limits, 1.0))
        agent, *_ = holder(folder)
    with pytest.raises(ProcessLookupError):
        os.kill(agent, 0)


def test_each_kind_of_gpu_tunes_each_problem_once(folder):
    with closing(LocalFleet([0, 1, 2], service=CARD)) as fleet:
        assert sorted(fleet.slots.values()) == [1, 2]
        tune_on_two_kinds(fleet)


def test_a_noisy_winner_is_shown_and_measured_again(folder, capsys):
    with closing(LocalFleet([0], service=CARD)) as fleet:
        (folder / "noise").touch()
        with pytest.warns(RuntimeWarning, match="other work was using the GPU while conv was timed"):
            (noisy,) = run(fleet, ITEMS[:1])
        (folder / "noise").unlink()
        later = run(fleet, ITEMS[:1]) + run(fleet, ITEMS[:1])
    assert [(r.source, r.noisy) for r in later] == [("searched", False), ("cached", False)]
    results = Results([noisy], 1, noisy.platform, noisy.limits, False, 1.0)
    found = results_json(results)
    assert (found["noisy"], found["results"][0]["winner"]["noisy"]) == (1, True)
    say_results(results)
    assert "conv (noisy)" in capsys.readouterr().out


def test_the_command_gives_what_one_process_does(cli):
    replay = ("tune", "--replay", SHIPPED_RECORDING, "--trials", 4)
    (spread,) = cli.json(*replay, "--devices", "0,2")
    assert spread["replayed"] and spread["results"] == cli.json(*replay)["results"]
    assert not cli.cache.exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("--devices", "0;1"), 2, "such as 0,2"),
        (("--devices", "1,1"), 2, "twice"),
        (("--devices", "0", "--ray", "local"), 2, "give one of them"),
        (("--devices", "0", "--record", "r.json.gz"), 2, "one GPU"),
        (("--devices", "all"), 3, "No usable GPU"),
        (("--ray", "local"), 3, "`ray` extra"),
    ],
)
def test_what_cannot_work_is_named(cli, arguments, status, message):
    assert message in cli("tune", "matmul m=8 n=8 k=8", *arguments, status=status, without=("ray",)).stderr


@pytest.mark.gpu
def test_all_gpus_fill_the_cache_that_run_reads(cli):
    problems = ("conv n=2 c=16 h=14 w=14 k=16 r=3 s=3 pad=1", "matmul m=128 n=64 k=64")
    kinds = cli.json("tune", *problems, "--devices", "all", "--budget", 0.1, gpu=True)
    assert {kind["counts"]["searched"] for kind in kinds} == {2}
    assert cli.json("run", *problems, gpu=True)["counts"]["ran"] == 2
