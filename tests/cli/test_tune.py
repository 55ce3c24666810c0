import json

import pytest

from tuner.measure.recording import SHIPPED_RECORDING, read_recording

REPLAY = ("tune", "--replay", SHIPPED_RECORDING, "--trials", 10)


@pytest.fixture(scope="module")
def recording():
    return read_recording(SHIPPED_RECORDING)


def test_a_replay_is_labelled_repeats_and_writes_no_cache(cli, recording):
    first, second = (cli.json(*REPLAY, "--seed", 3) for _ in range(2))
    assert first["replayed"]
    assert [(result["name"], result["status"]) for result in first["results"]] == [
        (item.name, "replayed") for item in recording.items
    ]
    assert first["results"] == second["results"]
    assert first["trials"] > 0
    assert not cli.cache.exists()


def test_a_problem_that_fails_does_not_stop_the_rest(cli, recording):
    done = cli(
        "tune", "--replay", SHIPPED_RECORDING, "matmul m=3 n=5 k=7", "matmul m=7 n=5 k=3", "--json", status=1
    )
    assert [result["status"] for result in json.loads(done.stdout)["results"]] == ["failed"] * 2
    assert "[2/2]" in done.stderr


def test_demo_without_a_gpu_says_so_and_replays(cli, recording):
    done = cli("demo", env={"COLUMNS": "80"})
    assert "No usable GPU" in done.stderr
    assert done.stdout.startswith("REPLAYED")
    assert all(item.name in done.stdout for item in recording.items)
    assert f"Recorded on {recording.platform.device.name}" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert not cli.cache.exists()
