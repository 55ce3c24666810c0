"""Reaching a Ray cluster, or starting one here."""

import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from tuner.errors import InputError, UnavailableError

_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_ADDRESS = re.compile(r"local|auto|ray://.+|[^/\s]+:(?P<port>[0-9]{1,5})")
_CONNECT_TIMEOUT_S = 10.0


def import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise UnavailableError("--ray needs Ray: install the `ray` extra") from error
    return ray


@contextmanager
def private_ray() -> Iterator[None]:
    """A Ray that is started inside this block listens on loopback alone, and contacts nothing else.

    Ray has no option for either. Its cluster switch is what keeps it on loopback, and its API server asks
    the clouds' metadata addresses where it runs, even with the dashboard and usage statistics off.
    """
    with patch.dict(os.environ, _PRIVATE):
        import_ray()
        with (
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            patch("ray._private.node.Node.start_api_server"),
        ):
            yield


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """The `ray` module, connected to the cluster at `address`, or for "local" to a new one."""
    if not (match := _ADDRESS.fullmatch(address)) or int(match["port"] or 0) >= 2**16:
        raise InputError(
            f"--ray must be the head node's HOST:6379, ray://HOST:10001, auto or local, not {address!r}"
        )
    local = address == "local"
    with ExitStack() as exits:
        if local:
            exits.enter_context(private_ray())
        ray = import_ray()
        exits.callback(ray.shutdown)
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if local:
                with _interrupt_deferred():
                    ray.init(address, include_dashboard=False, **quiet)
            else:
                _check_listening(address)
                ray.init(address, **quiet)
        except (OSError, ValueError, RuntimeError) as error:
            raise UnavailableError(f"Ray at {address!r} cannot be used: {error}") from error
        yield ray


def _check_listening(address: str) -> None:
    """Ray itself goes on trying a dead address for minutes."""
    from ray._private.services import canonicalize_bootstrap_address

    if not address.startswith("ray://") and (head := canonicalize_bootstrap_address(address)):
        host, _, port = head.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
        except OSError as error:
            raise ConnectionError(
                f"{head} does not answer ({error.strerror or error}); start a head node there with "
                "`ray start --head`, or give --ray local"
            ) from None


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """A half-started Ray crashes as it shuts down, or leaves processes. A second Ctrl-C is not held."""
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, signal.default_int_handler))
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, signal.default_int_handler) is signal.default_int_handler:
            raise KeyboardInterrupt
