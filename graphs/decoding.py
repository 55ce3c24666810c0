"""Decoding whatever holds a problem of any kind."""

from typing import Any

import msgspec

from tuner.graphs.norm import NORM_OPS, Norm
from tuner.graphs.problem import AnyProblem, Problem


def problem_hook(kind: type, fields: Any) -> AnyProblem:
    """msgspec's `dec_hook`, which picks the struct by its `op`."""
    if kind is not AnyProblem:
        raise NotImplementedError(f"{kind} cannot be decoded")
    is_norm = isinstance(fields, dict) and fields.get("op") in NORM_OPS
    return msgspec.convert(fields, Norm) if is_norm else msgspec.convert(fields, Problem)


def from_json(data: bytes | bytearray | str, kind: Any) -> Any:
    return msgspec.json.decode(data, type=kind, dec_hook=problem_hook)


def from_msgpack(data: Any, kind: Any) -> Any:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=problem_hook)
