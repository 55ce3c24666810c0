"""The fault drills that need no GPU, at full size: `python -m bench.drills`. See docs/deployment.md."""

import argparse
import json
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.drills.cache import crowd, scale
from bench.drills.runs import interrupts, kills, troubles

DRILLS: dict[str, Callable[[Path], dict[str, Any]]] = {
    "crowd": lambda folder: crowd(folder, processes=16, rounds=10_000),
    "kills": lambda folder: kills(folder, count=200),
    "interrupts": lambda folder: interrupts(folder, count=20),
    "troubles": troubles,
    "scale": lambda folder: scale(folder, few=100, many=100_000),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="DRILL", help=f"Of {', '.join(DRILLS)}. Else all.")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "results" / "drills.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(DRILLS):
        parser.error(f"there is no drill {min(unknown)!r}; use one of {', '.join(DRILLS)}")
    results = json.loads(arguments.output.read_text()) if arguments.output.exists() else {}
    results["machine"] = {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
    }
    failed = False
    for name in arguments.names or DRILLS:
        start_s = time.perf_counter()
        with tempfile.TemporaryDirectory(prefix="cudnn-tuner-drill-") as folder:
            try:
                result = DRILLS[name](Path(folder).resolve())
            except Exception as error:
                result = {"passed": False, "error": repr(error)}
        spent = {"elapsed_s": round(time.perf_counter() - start_s, 1), "load": round(os.getloadavg()[0], 1)}
        results[name] = result | spent
        failed |= not result["passed"]
        print(name, json.dumps(results[name]), flush=True)
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        arguments.output.write_text(json.dumps(results, indent=2) + "\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
