"""Winners from another checkout's search, to be timed beside this one's."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import tuner
from tuner.cache import Cache, Entry, Key

# Only the public surface, which every release has.
_SERVE = """
import sys, tuner
for line in sys.stdin:
    try:
        tuner.tune(tuner.Graph.from_json(line), {budget_s}, cache={cache!r}, allow_tf32={allow_tf32})
    except tuner.TunerError as error:
        print(error, file=sys.stderr)
    print(flush=True)
"""


class OtherRelease:
    """One process for all the problems, as this side has, so that both start their workers once."""

    def __init__(self, checkout: Path, budget_s: float, allow_tf32: bool) -> None:
        if not (checkout / "tuner" / "__init__.py").is_file():
            raise tuner.InputError(f"{checkout} is not a checkout of cudnn-tuner")
        self._cache = TemporaryDirectory(prefix="cudnn-tuner-other-")
        path = os.pathsep.join(filter(None, [str(checkout.resolve()), os.environ.get("PYTHONPATH")]))
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-c",
                _SERVE.format(budget_s=budget_s, cache=self._cache.name, allow_tf32=allow_tf32),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": path},
        )

    def tune(self, key: Key) -> Entry:
        assert self._process.stdin and self._process.stdout
        print(tuner.Graph.from_problem(key.problem).to_json(), file=self._process.stdin, flush=True)
        self._process.stdout.readline()
        if entry := Cache(Path(self._cache.name)).get(key):
            return entry
        raise tuner.TunerError("the other checkout stored no winner under the same key")

    def close(self) -> None:
        self._process.communicate(timeout=60)
        self._cache.cleanup()
