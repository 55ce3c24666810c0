"""`cudnn-tuner doctor`."""

import typer

from tuner.cli import options
from tuner.cli.checks import cache_check, machine_checks
from tuner.cli.output import Status, say, say_json


def doctor(cache: options.CacheFolder = None, json: options.Json = False) -> None:
    """Check the driver, the GPU, the libraries and the cache folder, and say how to get what is missing."""
    machine, major = machine_checks()
    checks = [*machine, cache_check(cache)]
    failed = [check for check in checks if not check.ok]
    if json:
        say_json({"ok": not failed, "checks": checks})
    else:
        for check in checks:
            say(f"{'ok' if check.ok else 'NOT OK':<8}{check.name:<15}{check.detail}")
            if check.fix:
                say(f"{'':<8}{'  fix:':<15}{check.fix}")
        say()
        if any("pip install" in check.fix for check in failed):
            say(f"In a clone of the project, this installs every library: pip install '.[cu{major}]'")
        if any(check.name == "GPU" for check in failed):
            say("Without a GPU, these still work: problems, engines --device h100, tune --replay, demo")
        say(f"Not ready: {', '.join(check.name for check in failed)}" if failed else "Ready to tune.")
    if failed:
        raise typer.Exit(Status.FAILED if all(check.ok for check in machine) else Status.UNAVAILABLE)
