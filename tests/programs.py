"""Running a short program in a new process."""

import subprocess
import sys
from textwrap import dedent


def run(code):
    result = subprocess.run([sys.executable, "-c", dedent(code)], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result
