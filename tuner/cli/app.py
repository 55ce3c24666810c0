"""The command tree, and the one place where errors become exit statuses."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import tuner
from tuner.cli.cache import commands as cache_commands
from tuner.cli.doctor import doctor
from tuner.cli.engines import engines
from tuner.cli.models import build
from tuner.cli.options import flattened
from tuner.cli.output import Status, flush_or_discard, note, replace_closed_streams, say
from tuner.cli.problems import problems
from tuner.cli.report import report
from tuner.cli.run import run
from tuner.cli.tune import demo, tune
from tuner.errors import InputError, TunerError, UnavailableError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (tune, problems, engines, build, run, report, doctor, demo):
    app.command()(flattened(_command))

app.add_typer(cache_commands, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        say(f"cudnn-tuner {tuner.__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find the fastest way to run convolutions and matmuls on an NVIDIA GPU, and cache it.

    Exit status: 0 done, 1 some problem failed, 2 bad input, 3 no usable GPU or library.
    """


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(f"warning: {message}")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with its status."""
    replace_closed_streams()
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="cudnn-tuner")
        except InputError as error:
            _fail(error, Status.BAD_INPUT)
        except UnavailableError as error:
            _fail(error, Status.UNAVAILABLE)
        except (TunerError, OSError) as error:
            _fail(error, Status.FAILED)


def _fail(error: Exception, status: Status) -> None:
    flush_or_discard(sys.stdout)
    note(f"error: {error}")
    sys.exit(status.value)
