"""Output that nobody can read, and cells too long to pad to."""

import os
from functools import partial

import pytest

from tuner.cli.output import say_table
from tuner.measure.recording import SHIPPED_RECORDING

MATMUL = "matmul m=64 n=32 k=16"
COMMANDS = [["--version"], ["--help"], ["problems", MATMUL], ["problems", MATMUL, "--json"]]


def test_a_long_cell_is_whole_and_pads_no_other_row(capsys, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    say_table(("name", "count"), [("n" * 100_000, "1"), ("short", "2")], figures=range(1, 2))
    lines = capsys.readouterr().out.splitlines()
    assert lines == ["name   count", "-" * 12, "n" * 100_000 + "      1", "short      2"]


@pytest.mark.parametrize("arguments", [*COMMANDS, ["doctor"], ["cache", "list", "--json"]], ids=" ".join)
def test_a_closed_standard_output_is_one_line_of_error(cli, arguments):
    errors = cli(*arguments, status=1, preexec_fn=partial(os.close, 1)).stderr
    assert errors.startswith("error: standard output is closed") and errors.count("\n") == 1


@pytest.fixture
def broken_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.mark.parametrize("arguments", COMMANDS, ids=" ".join)
def test_a_broken_pipe_ends_a_command_quietly(cli, arguments, broken_pipe):
    assert cli(*arguments, status=1, stdout=broken_pipe, env={"PYTHONUNBUFFERED": ""}).stderr == ""


def test_a_full_disk_is_one_line_of_error(cli):
    with open("/dev/full", "w") as full:
        errors = cli("problems", MATMUL, status=1, stdout=full, env={"PYTHONUNBUFFERED": ""}).stderr
    assert "No space left" in errors and errors.count("\n") == 1


def test_files_are_written_though_nothing_can_be_shown(cli, broken_pipe):
    cli("problems", MATMUL, "-o", "w.json", preexec_fn=partial(os.closerange, 1, 3))
    arguments = ("tune", "--replay", SHIPPED_RECORDING, "--trials", 2, "--report", "r.csv")
    with cli.start(*arguments, stdout=broken_pipe, stderr=broken_pipe) as process:
        assert process.wait(240) == 1
    assert "matmul" in (cli.folder / "w.json").read_text()
    assert "replayed" in (cli.folder / "r.csv").read_text()
