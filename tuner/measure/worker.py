"""An object that lives in a process of its own, so that a crash or a hang costs only that process.

The process is a fresh interpreter started with `subprocess`. Unlike `multiprocessing`, that needs no
`__main__` guard, and works in notebooks and daemon processes.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from multiprocessing.connection import Connection
from typing import Any

from msgspec import Raw, Struct, msgpack

from tuner import errors
from tuner.graphs.decoding import from_msgpack
from tuner.providers.cudnn.library import loaded

_START_TIMEOUT_S = 180.0
_BOOT = "import sys; sys.path[:] = sys.argv[3:]; from tuner.measure.serving import serve; serve()"

_running: "weakref.WeakSet[Worker]" = weakref.WeakSet()


class WorkerStartError(errors.WorkerError):
    """The process or its service did not start, so no call is to blame."""


class WorkerDiedError(errors.WorkerError):
    """The process ended during a call."""


class WorkerTimeoutError(errors.WorkerError):
    """A call outlasted its time-out, and the process was killed."""


class Request(Struct, array_like=True):
    """The first names the service, and has the caller's libraries before the service's arguments."""

    method: str
    arguments: list[Raw]


class Reply(Struct, array_like=True):
    """A value, or the name and arguments of an exception."""

    value: Raw
    error: str = ""
    arguments: tuple[str, ...] = ()


class Worker:
    """Calls the methods of `service(*arguments)`, where `service` is written `module:Class`.

    Arguments are decoded by the method's annotations. After a crash or a time-out `alive` is false, and
    the next call starts a new process. One thread uses a worker at a time. The process loads the cuDNN and
    CUDA libraries that this one has loaded, and does not start with any others.
    """

    def __init__(self, service: str, *arguments: Any) -> None:
        self._service = service
        self._arguments = arguments
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        if self.alive:
            return
        self.stop()
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever socket.setdefaulttimeout says
        theirs.setblocking(True)
        watched, held = os.pipe()
        self._connection = Connection(ours.detach())
        self._lifeline = os.fdopen(held, "wb")
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), str(watched), *_import_path()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=(theirs.fileno(), watched),
                start_new_session=True,  # Ctrl-C is for the parent to act on
            )
        finally:
            theirs.close()
            os.close(watched)
        _running.add(self)
        try:
            self._exchange(self._service, (loaded(), *self._arguments), None, _START_TIMEOUT_S)
        except errors.TunerError as error:
            self.stop()
            if isinstance(error, errors.WorkerError | errors.CudaError) and not isinstance(
                error, MemoryError
            ):
                raise WorkerStartError(f"the worker process did not start: {error}") from None
            raise

    def call(self, method: str, *arguments: Any, returns: Any = None, timeout_s: float) -> Any:
        self.start()
        return self._exchange(method, arguments, returns, timeout_s)

    def kill(self) -> None:
        """End the process from any thread. A call in progress raises WorkerDiedError."""
        if process := self._process:
            process.kill()
            process.wait()

    def stop(self) -> None:
        if self._process is not None:
            self.kill()
            self._forget()

    def _forget(self) -> None:
        self._process = None
        _running.discard(self)
        for end in (self._connection, self._lifeline, self._log):
            end.close()

    def _exchange(self, method: str, arguments: tuple[Any, ...], returns: Any, timeout_s: float) -> Any:
        request = msgpack.encode(Request(method, [Raw(msgpack.encode(value)) for value in arguments]))
        try:
            self._connection.send_bytes(request)
            if not self._connection.poll(timeout_s):
                raise WorkerTimeoutError(f"no answer within {timeout_s:g} s")
            reply = msgpack.decode(self._connection.recv_bytes(), type=Reply)
        except (EOFError, OSError):
            raise WorkerDiedError(self._last_words()) from None
        except BaseException:
            self.stop()  # its late answer must not pass for the answer to the next call
            raise
        if reply.error:
            raise getattr(errors, reply.error)(*reply.arguments)
        return from_msgpack(reply.value, returns)

    def _last_words(self) -> str:
        assert self._process is not None
        try:
            status = self._process.wait(5)
            ending = f"ended by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
        except subprocess.TimeoutExpired:
            ending = "closed its connection"
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        self.stop()
        return f"{ending}: {lines[-1][:300]}" if lines else ending


def _import_path() -> list[str]:
    # The package's own root comes last, for installs that are found through an import hook.
    root = os.path.dirname(os.path.dirname(os.path.abspath(errors.__file__)))
    return [*(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)), root]


def _disown() -> None:
    """A forked child must neither talk to its parent's workers nor keep them alive."""
    for worker in list(_running):
        worker._forget()


os.register_at_fork(after_in_child=_disown)
