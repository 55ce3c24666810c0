"""The worker process's side of `Worker`."""

import fcntl
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any, NoReturn, get_type_hints

from msgspec import Raw, msgpack

from tuner import errors
from tuner.cuda.launch import unload_modules
from tuner.graphs.decoding import from_msgpack
from tuner.measure.worker import Reply, Request
from tuner.providers.cudnn.library import Loaded, adopt

_NOTHING = Raw(msgpack.encode(None))


def serve() -> NoReturn:
    connection = Connection(int(sys.argv[1]))
    _die_with_parent(int(sys.argv[2]))
    service = None
    while True:
        try:
            request = msgpack.decode(connection.recv_bytes(), type=Request)
        except (EOFError, OSError):
            os._exit(0)  # without destructors: plans destroyed at exit have crashed
        try:
            if service is None:
                if callers := msgpack.decode(request.arguments.pop(0), type=Loaded | None):
                    adopt(callers)
                kind = resolve_name(request.method)
                service = kind(*_arguments(kind.__init__, request))
                reply = Reply(_NOTHING)
            else:
                method = getattr(type(service), request.method)
                reply = Reply(Raw(msgpack.encode(method(service, *_arguments(method, request)))))
                unload_modules()  # between calls nothing is capturing
        except Exception as error:
            reply = _failure(error)
        connection.send_bytes(msgpack.encode(reply))


def _die_with_parent(lifeline: int) -> None:
    """Have the kernel kill this process when the parent's end of a pipe closes.

    A watching thread would starve while a hung call holds the GIL, and PR_SET_PDEATHSIG fires as soon
    as the thread that started us ends.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    watch = select.poll()
    watch.register(lifeline, select.POLLHUP)
    if watch.poll(0):
        os._exit(0)


@cache
def _annotations(function: Callable[..., Any]) -> list[Any]:
    return [hint for name, hint in get_type_hints(function).items() if name != "return"]


def _arguments(function: Callable[..., Any], request: Request) -> list[Any]:
    pairs = zip(request.arguments, _annotations(function), strict=False)
    return [from_msgpack(value, hint) for value, hint in pairs]


def _failure(error: Exception) -> Reply:
    """Our exceptions cross as the nearest public class. Any other is a fault of ours."""
    for kind in type(error).__mro__:
        if getattr(errors, kind.__name__, None) is kind:
            return Reply(_NOTHING, kind.__name__, tuple(map(str, error.args)))
    if isinstance(error, MemoryError):
        return Reply(_NOTHING, "OutOfMemoryError", ("allocating memory", str(error)))
    if isinstance(error, ImportError):
        return Reply(_NOTHING, "UnavailableError", (f"{error}. Run `cudnn-tuner doctor`.",))
    place = traceback.extract_tb(error.__traceback__)[-1]
    return Reply(_NOTHING, "WorkerError", (f"{error!r} at {place.filename}:{place.lineno}",))
