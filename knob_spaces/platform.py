"""The device and the libraries that engine ids and timings belong to."""

from msgspec import Struct


class Device(Struct, frozen=True):
    """A kind of GPU. Equal cards compare equal: there is no ordinal or bus id here."""

    name: str
    architecture: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_memory_bytes: int  # the most that one block can ask for
    l2_bytes: int
    clock_khz: int
    memory_clock_khz: int
    memory_bus_bits: int


class Libraries(Struct, frozen=True):
    """Versions, each written `major.minor.patch`."""

    cudnn: str
    cublaslt: str
    frontend: str


class Platform(Struct, frozen=True):
    device: Device
    libraries: Libraries
