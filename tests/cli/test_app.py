import pytest

import tuner

MATMUL = "matmul m=64 n=32 k=16"


def test_version(cli):
    assert cli("--version").stdout == f"cudnn-tuner {tuner.__version__}\n"


def test_help_names_every_command(cli):
    words = cli("--help").stdout.split()
    assert {"tune", "problems", "engines", "run", "cache", "doctor", "demo"} <= set(words)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tune"], "WORKLOAD"),
        (["tune", "resnet5"], "resnet50"),
        (["tune", MATMUL, "--budget", "0"], "budget"),
        (["tune", MATMUL, "--trials", "0"], "trials"),
        (["tune", MATMUL, "--trials", "5", "--exhaustive"], "--exhaustive"),
        (["tune", MATMUL, "--max-workspace", "lots"], "--max-workspace"),
        (["tune", MATMUL, "--record", "no/such/folder.gz"], "no/such"),
        (["tune", MATMUL, "--record", "a", "--replay", "b"], "--replay"),
        (["tune", "--replay", "absent.json.gz"], "absent.json.gz"),
        (["run", MATMUL, "--dtype", "int4"], "int4"),
        (["run", MATMUL, "--cache", __file__], "is a file"),
        (["engines", "conv n=1"], "conv n=1"),
        (["engines", MATMUL, "--device", "[/b]100"], "[/b]100"),
        (["problems", MATMUL, "--fast"], "fast"),
    ],
)
def test_bad_input_is_reported_before_the_missing_gpu(cli, arguments, cause):
    done = cli(*arguments, status=2)
    assert cause in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize("command", ["tune", "run", "engines"])
def test_without_a_gpu_the_ways_on_are_named(cli, command):
    done = cli(command, MATMUL, "--json", status=3)
    assert all(way in done.stderr for way in ("--device h100", "--replay", "demo", "doctor"))
    assert done.stdout == ""
    assert not cli.cache.exists()


def test_run_starts_without_the_search(cli):
    imports = cli("run", MATMUL, status=3, python=("-X", "importtime")).stderr
    assert "tuner.cli.run" in imports
    assert "optuna" not in imports
