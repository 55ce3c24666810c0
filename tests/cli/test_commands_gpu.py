import json
import shlex
import signal

import pytest

pytestmark = pytest.mark.gpu

PROBLEMS = ("conv n=2 c=16 h=14 w=14 k=16 r=3 s=3 pad=1", "matmul m=128 n=64 k=64")


def test_tune_then_skip_then_run(cli):
    miss = cli("run", *PROBLEMS, "--max-workspace", "64MiB", gpu=True, status=1)
    program, *fix = shlex.split(miss.stderr.splitlines()[-1])
    assert (program, fix) == ("cudnn-tuner", ["tune", *PROBLEMS, "--max-workspace", "64MiB"])

    first = cli.json(*fix, "--budget", 0.3, gpu=True)
    assert [result["status"] for result in first["results"]] == ["searched"] * 2
    assert first["trials"] > 0
    assert not first["replayed"]

    second = cli.json(*fix, gpu=True)
    assert (second["counts"]["cached"], second["trials"]) == (2, 0)

    done = cli("run", *fix[1:], "--json", gpu=True, python=("-X", "importtime"))
    ran = json.loads(done.stdout)
    assert (ran["counts"]["ran"], ran["trials"]) == (2, 0)
    assert all(result["time_us"] > 0 for result in ran["results"])
    assert [r["winner"] for r in ran["results"]] == [r["winner"] for r in first["results"]]
    assert "tuner.cache" in done.stderr
    assert "optuna" not in done.stderr


def test_ctrl_c_keeps_what_finished(cli):
    many = [f"conv n={n} c=16 h=14 w=14 k=16 r=3 s=3 pad=1" for n in range(2, 12)]
    with cli.start("tune", *many, "--budget", 0.3, "--json", gpu=True) as process:
        assert any(line.startswith("[1/10]") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        out, errors = process.communicate(timeout=60)
    assert process.returncode == 130, errors
    assert 1 <= json.loads(out)["counts"]["searched"] <= len(cli.json("cache", "list")) < 10


def test_doctor_is_content(cli):
    assert cli.json("doctor", gpu=True)["ok"]


def test_demo_measures_and_leaves_the_cache_alone(cli):
    found = cli.json("demo", gpu=True)
    assert found["counts"]["searched"] == len(found["results"]) > 1
    assert not cli.cache.exists()
