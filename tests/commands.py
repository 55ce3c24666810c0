import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


class Command:
    """Runs `python -m tuner` in a real process, with a cache of its own and no GPU unless asked."""

    def __init__(self, folder):
        self.folder = folder
        self.cache = folder / "cache"

    def start(self, *arguments, gpu=False, without=(), env=None, python=(), **pipes):
        variables = {
            name: value for name, value in os.environ.items() if name not in ("COLUMNS", "FORCE_COLOR")
        }
        paths = filter(None, (str(ROOT), os.environ.get("PYTHONPATH")))
        variables |= {"CUDNN_TUNER_CACHE": str(self.cache), "PYTHONPATH": os.pathsep.join(paths)}
        variables |= {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        # None in sys.modules is how Python marks a module as absent.
        hide = (
            f"import sys; sys.modules.update(dict.fromkeys({without!r})); import tuner.cli; tuner.cli.main()"
        )
        command = [
            sys.executable,
            *python,
            *(("-c", hide) if without else ("-m", "tuner")),
            *map(str, arguments),
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | pipes
        return subprocess.Popen(command, cwd=self.folder, env=variables | (env or {}), text=True, **pipes)

    def __call__(self, *arguments, status=0, **options):
        with self.start(*arguments, **options) as process:
            try:
                out, errors = process.communicate(timeout=240)
            finally:
                process.kill()
        assert "Traceback" not in errors, errors
        assert process.returncode == status, errors
        return subprocess.CompletedProcess(arguments, status, out, errors)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)


@pytest.fixture
def cli(tmp_path):
    # A test run in a shell's background ignores SIGINT, and its children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield Command(tmp_path)
    signal.signal(signal.SIGINT, before)
