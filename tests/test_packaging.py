"""The project as it is installed, beside a user's own files."""

import subprocess
import sys

USER = """
import graphs.loss, knob_spaces, tuner
assert (graphs.loss.OWNER, knob_spaces.OWNER) == ("user", "user")
graph = tuner.Graph()
a = graph.input("a", (8, 8), "float16")
graph.output("c", graph.matmul(a, a))
assert tuner.KnobSpace(0, ()).size == 0
"""


def test_a_users_own_modules_neither_hide_ours_nor_are_hidden(tmp_path):
    (tmp_path / "graphs").mkdir()
    for name in ("graphs/loss.py", "knob_spaces.py"):
        (tmp_path / name).write_text("OWNER = 'user'")
    subprocess.run([sys.executable, "-c", USER], cwd=tmp_path, check=True)
