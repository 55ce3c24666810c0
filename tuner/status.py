"""Lines and a bar on standard error. The work goes on even if nobody can read them."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO, TextIOWrapper
from typing import Any, NamedTuple

from tuner.text import plain

_REDRAW_S = 0.25
_BAR_COLUMNS = 20
_NOTEBOOK_COLUMNS = 100
_MARGIN_COLUMNS = 3  # a line that wrapped, as with the echo of Ctrl-C, could not be erased

_lock = threading.RLock()
_eraser = ""  # what removes the bar that is on the screen


class Status(NamedTuple):
    verb: str
    done: int
    total: int | None  # None if it is not known
    elapsed_s: float
    detail: str

    @property
    def figures(self) -> str:
        return f"{self.done}{f'/{self.total}' if self.total else ' done'}, {self.elapsed_s:.0f} s"


def can_draw() -> bool:
    """Whether standard error is a terminal or a notebook's cell."""
    with suppress(AttributeError, OSError, ValueError):
        return _in_notebook() or (sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"))
    return False


def write_line(text: str) -> None:
    """It takes the place of a bar, which comes back below it when next drawn."""
    with _lock:
        erase()
        _write("".join(plain(line) + "\n" for line in text.split("\n")))


def draw(status: Status) -> None:
    """rich only renders the line: its live display hides the cursor, and exits on a broken pipe."""
    global _eraser
    from rich.console import Console
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    notebook, columns = _in_notebook(), _NOTEBOOK_COLUMNS
    if not notebook:
        with suppress(AttributeError, OSError, ValueError):
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or columns
    encoding = getattr(sys.stderr, "encoding", None)  # decides between line drawing and ASCII
    console = Console(
        file=TextIOWrapper(BytesIO(), encoding), force_terminal=True, force_jupyter=False, width=columns
    )
    bar = ProgressBar(status.total, status.done, _BAR_COLUMNS, animation_time=status.elapsed_s)
    parts = ((part.text, part.style or "") for part in console.render(bar))
    line = Text.assemble(f"{status.verb} ", *parts, f" {status.figures}  {plain(status.detail)}")
    line.truncate(max(columns - _MARGIN_COLUMNS, 1), overflow="ellipsis", pad=notebook)
    with console.capture() as rendered:
        console.print(line, end="", soft_wrap=True)
    with _lock:
        # A notebook knows colours and carriage returns, and no other control. In a terminal the cursor
        # waits at the start of the line, so that whatever else is printed covers the bar.
        _eraser = f"\r{' ' * columns}\r" if notebook else "\r\x1b[2K"
        _write(f"\r{rendered.get()}" if notebook else f"{_eraser}{rendered.get()}\r")


def erase() -> None:
    global _eraser
    with _lock:
        if _eraser:
            _write(_eraser)
            _eraser = ""


def keep_calling(tick: Callable[[], bool]) -> None:
    """Call `tick` a few times a second, on a thread of its own, until it gives False."""

    def loop() -> None:
        time.sleep(_REDRAW_S)
        while tick():
            time.sleep(_REDRAW_S)

    with suppress(RuntimeError):  # no thread starts while the interpreter exits
        threading.Thread(target=loop, name="cudnn-tuner-progress", daemon=True).start()


def _in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel.")


def _write(text: str) -> None:
    stream: Any = sys.stderr
    original: Any = sys.__stderr__
    with suppress(AttributeError, OSError, ValueError):  # it is None, broken or closed
        encoding = getattr(stream, "encoding", None) or "utf-8"
        data = text.encode(encoding, "backslashreplace")
        if stream is original:
            # Past the buffer: what stayed there unwritten would change the exit status.
            stream.flush()
            while data:
                data = data[os.write(stream.fileno(), data) :]
        else:
            stream.write(data.decode(encoding))
            stream.flush()


def _forget() -> None:
    global _lock, _eraser
    _lock, _eraser = threading.RLock(), ""


os.register_at_fork(after_in_child=_forget)
