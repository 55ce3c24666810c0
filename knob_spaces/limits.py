"""What a candidate is held to."""

from msgspec import Struct

WORKSPACE_SHARE = 0.25  # of the free memory, where no limit is set


class Limits(Struct, frozen=True, omit_defaults=True):
    """None means a share of the free memory for the workspace, and the device's limit for shared memory."""

    max_workspace_bytes: int | None = None
    max_shared_memory_bytes: int | None = None
    deterministic: bool = False
    allow_tf32: bool = False
    cold_l2: bool = False  # time with the L2 cache emptied before every run
    fast_accumulation: bool = False  # FP8 sums may stay in the tensor cores' short accumulator


def over_workspace(needed_bytes: int, limit_bytes: int | None) -> str | None:
    """The reason to turn a candidate down, if it needs too much."""
    if limit_bytes is None or needed_bytes <= limit_bytes:
        return None
    return f"needs {needed_bytes} bytes of workspace; the limit is {limit_bytes}"
