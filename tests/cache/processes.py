"""Other processes that use a cache, and the files that they leave in it."""

import subprocess
import sys
import textwrap
from pathlib import Path


def files(cache):
    return sorted(path for path in cache.folder.rglob("*") if path.is_file())


def start(cache, code):
    head = "from tests.cache.samples import *\nfrom tuner.cache import Cache\n"
    head += f"cache = Cache({str(cache.folder)!r})\n"
    command = [sys.executable, "-c", head + textwrap.dedent(code)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=subprocess.PIPE, text=True)


def finish(process):
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return errors
