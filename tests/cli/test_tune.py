import json
import os
import pty
import signal
from contextlib import suppress

import optuna
import pytest
from msgspec.structs import replace

from tests.search.synthetic import PROBLEM, conv_graph, record
from tuner.graphs.workload import Item
from tuner.measure.recording import SHIPPED_RECORDING, read_recording, write_recording

RECORDED = "conv n=8 c=32 h=16 w=16 k=32 r=3 s=3 pad=1"


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    """The arguments that replay a made-up recording of two problems."""
    recording = record(problems=(PROBLEM, conv_graph(batch=4).problem()))
    first, second = recording.problems
    path = tmp_path_factory.mktemp("recording") / "recording.json.gz"
    write_recording(path, replace(recording, problems=(replace(first, item=Item("[/b]", PROBLEM)), second)))
    return ("tune", "--replay", path)


def test_a_replay_is_labelled_repeats_and_writes_no_cache(cli, replay):
    options = {"without": ("cupy", "cudnn", "cuda")}
    first, second = (cli.json(*replay, "--trials", 12, "--seed", 3, **options) for _ in range(2))
    assert first["replayed"]
    assert [(r["name"], r["status"]) for r in first["results"]] == [
        ("[/b]", "replayed"),
        ("layer1", "replayed"),
    ]
    assert first["results"] == second["results"]
    assert all(0 < result["outcomes"]["timed"] <= 12 for result in first["results"])
    assert not cli.cache.exists()


def test_the_limits_reach_the_search(cli, replay):
    def winner(*limits):
        return cli.json(*replay, RECORDED, *limits)["results"][0]["winner"]

    free, held = winner(), winner("--max-workspace", "1KiB", "--max-shared-memory", "96KiB")
    assert held["workspace_bytes"] <= 1024 < free["workspace_bytes"]
    assert held["shared_memory_bytes"] <= 96 * 1024 < free["shared_memory_bytes"]


def test_a_problem_that_fails_does_not_stop_the_rest(cli, replay):
    done = cli(*replay, "matmul m=3 n=5 k=7", RECORDED, "--json", status=1)
    assert [result["status"] for result in json.loads(done.stdout)["results"]] == ["failed", "replayed"]
    assert "does not hold matmul" in done.stderr


def test_a_terminal_gets_a_bar_and_the_results_stay_clean(cli, replay):
    screen, device = pty.openpty()
    with cli.start(*replay, stderr=device, env={"TERM": "xterm"}) as process:
        os.close(device)
        drawn = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(screen, 4096):
                drawn += chunk
        out = process.stdout.read()
    os.close(screen)
    assert process.returncode == 0, drawn
    assert b"Replaying" in drawn
    assert b"2/2" in drawn
    assert out.startswith("REPLAYED")
    assert "[/b]" in out
    assert "\x1b" not in out


def test_ctrl_c_shows_what_finished(cli, replay):
    recording = read_recording(replay[-1])
    write_recording(cli.folder / "long.json.gz", replace(recording, problems=recording.problems * 100))
    with cli.start("tune", "--replay", "long.json.gz", "--json") as process:
        assert any(line.startswith("[1/200]") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        out, errors = process.communicate(timeout=60)
    assert process.returncode == 130, errors
    assert "Traceback" not in errors
    counts = json.loads(out)["counts"]
    assert 0 < counts["replayed"] == 200 - counts["unfinished"] < 200


def test_demo_without_a_gpu_says_so_and_replays(cli):
    done = cli("demo", env={"COLUMNS": "80"})
    recording = read_recording(SHIPPED_RECORDING)
    assert "No usable GPU" in done.stderr
    assert done.stdout.startswith("REPLAYED")
    assert all(item.name in done.stdout for item in recording.items)
    assert f"Recorded on {recording.platform.device.name}" in done.stdout
    assert not cli.cache.exists()


def test_a_report_and_the_studies_are_written(cli, replay, tmp_path):
    report, url = tmp_path / "report.csv", f"sqlite:///{tmp_path}/studies.db"
    cli(*replay, "--trials", 3, "--report", report, "--study-storage", url)
    assert "layer1" in report.read_text()
    assert [name.partition(":")[0] for name in optuna.get_all_study_names(url)] == ["replayed"] * 2


def test_a_named_sampler_chooses_here_and_on_several_devices(cli, replay):
    def outcomes(*arguments):
        printed = cli.json(*replay, RECORDED, "--trials", 12, *arguments)
        return (printed[0] if "--devices" in arguments else printed)["results"][0]["outcomes"]

    assert outcomes("--sampler", "random", "--devices", "0") == outcomes("--sampler", "random") != outcomes()


@pytest.mark.parametrize(
    "arguments",
    [
        ("--sampler", "best"),
        ("--sampler", "tpe", "--exhaustive"),
        ("--study-storage", "studies"),
        ("--report", "a.txt"),
        ("--cold-l2", "--missed"),
    ],
)
def test_options_that_cannot_work_are_bad_input(cli, replay, arguments):
    assert not cli(*replay, *arguments, status=2).stdout
