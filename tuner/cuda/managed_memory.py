"""Pinned and managed memory, which the GPU can use where it lies."""

from collections.abc import Container, Iterable
from functools import cache
from typing import Any

from tuner.cuda.driver import driver


@cache
def _attribute(name: str) -> Any:
    return getattr(driver().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")


def mapped_address(pointer: int, span_bytes: int) -> int | None:
    """The current device's address for host memory, or None unless it is pinned or managed."""
    query, attribute = driver().cuPointerGetAttribute, _attribute("DEVICE_POINTER")
    ends = (pointer, pointer + span_bytes - 1)
    # Where the GPU can page in any host memory, only the type tells memory that CUDA knows from the rest.
    if any(status or not kind for status, kind in (query(_attribute("MEMORY_TYPE"), end) for end in ends)):
        return None
    status, address = query(attribute, pointer)
    return None if status else int(address)


def managed_ranges(
    pointers: Iterable[int], spans_bytes: Iterable[int], known: Container[int] = ()
) -> list[tuple[int, int]]:
    """The pointers that are to managed memory, each with its span. The `known` ones are not."""
    query, attribute = driver().cuPointerGetAttribute, _attribute("IS_MANAGED")
    pairs = zip(pointers, spans_bytes, strict=True)
    return [each for each in pairs if each[0] not in known and query(attribute, each[0])[1]]


def prefetch(ranges: Iterable[tuple[int, int]], ordinal: int, stream: int) -> None:
    """Move managed memory to the device, in order on a stream that is not capturing."""
    bindings = driver()
    location = bindings.CUmemLocation()
    location.type, location.id = bindings.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, ordinal
    move = getattr(bindings, "cuMemPrefetchAsync_v2", bindings.cuMemPrefetchAsync)  # its name in CUDA 12
    for pointer, span_bytes in ranges:
        move(pointer, span_bytes, location, 0, stream)  # a hint: if it is refused, pages move on demand
