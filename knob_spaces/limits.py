"""What a candidate is held to."""

from msgspec import Struct


class Limits(Struct, frozen=True, omit_defaults=True):
    """None means a share of the free memory for the workspace, and the device's limit for shared memory."""

    max_workspace_bytes: int | None = None
    max_shared_memory_bytes: int | None = None
    deterministic: bool = False
    allow_tf32: bool = False
    cold_l2: bool = False  # time with the L2 cache emptied before every run
