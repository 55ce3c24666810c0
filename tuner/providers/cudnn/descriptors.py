"""cuDNN's backend descriptors through ctypes. The numbers are the stable ones of `cudnn_graph.h`."""

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import Any

from tuner.errors import CudaError, UnsupportedError
from tuner.providers.cudnn.library import backend


class Type(IntEnum):
    HANDLE = 0
    DATA_TYPE = 1
    BOOLEAN = 2
    INT64 = 3
    FLOAT = 4
    DOUBLE = 5
    CONVOLUTION_MODE = 7
    KNOB_TYPE = 9
    NUMERICAL_NOTE = 11
    POINTWISE_MODE = 14
    DESCRIPTOR = 15
    BEHAVIOR_NOTE = 19
    CHAR = 24
    NORM_MODE = 27
    NORM_PHASE = 28


class Kind(IntEnum):
    POINTWISE = 0
    CONVOLUTION = 1
    ENGINE = 2
    ENGINE_CONFIG = 3
    KNOB_CHOICE = 7
    KNOB_INFO = 8
    OPERATION_FPROP = 10
    OPERATION_WGRAD = 11
    OPERATION_DGRAD = 12
    OPERATION_POINTWISE = 13
    OPERATION_GRAPH = 15
    TENSOR = 17
    MATMUL = 18
    OPERATION_MATMUL = 19
    OPERATION_NORM_FORWARD = 29
    OPERATION_NORM_BACKWARD = 30
    DEVICE_PROPERTIES = 38


_ELEMENTS: dict[Type, Any] = {
    Type.HANDLE: ctypes.c_void_p,
    Type.DESCRIPTOR: ctypes.c_void_p,
    Type.BOOLEAN: ctypes.c_bool,
    Type.INT64: ctypes.c_int64,
    Type.FLOAT: ctypes.c_float,
    Type.DOUBLE: ctypes.c_double,
    Type.CHAR: ctypes.c_char,
}

Attribute = tuple[int, Type, Any]


@cache
def _library() -> ctypes.CDLL:
    library, pointer, enum, size = backend(), ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
    library.cudnnBackendCreateDescriptor.argtypes = [enum, pointer]
    library.cudnnBackendDestroyDescriptor.argtypes = [pointer]
    library.cudnnBackendFinalize.argtypes = [pointer]
    library.cudnnBackendSetAttribute.argtypes = [pointer, enum, enum, size, pointer]
    library.cudnnBackendGetAttribute.argtypes = [pointer, enum, enum, size, pointer, pointer]
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    status = getattr(_library(), name)(*arguments)
    if status:
        declined = status // 1000 in (2, 3)  # the BAD_PARAM and NOT_SUPPORTED families
        raise (UnsupportedError if declined else CudaError)(
            name, _library().cudnnGetErrorString(status).decode()
        )


class Descriptor:
    """A descriptor, finalized if it is given attributes as (name, type, value or values)."""

    def __init__(self, kind: Kind, *attributes: Attribute) -> None:
        self.pointer = ctypes.c_void_p()
        self._destroy = _library().cudnnBackendDestroyDescriptor
        self._attributes = attributes  # cuDNN may keep pointers into the descriptors among them
        _call("cudnnBackendCreateDescriptor", kind, ctypes.byref(self.pointer))
        for name, type_, given in attributes:
            values = given if isinstance(given, Sequence) else [given]
            if type_ is Type.DESCRIPTOR:
                values = [value.pointer for value in values]
            array = (_ELEMENTS.get(type_, ctypes.c_int) * len(values))(*values)
            _call("cudnnBackendSetAttribute", self.pointer, name, type_, len(values), array)
        if attributes:
            _call("cudnnBackendFinalize", self.pointer)

    def get(self, name: int, type_: Type, most: int = 1) -> list[int]:
        array = (_ELEMENTS.get(type_, ctypes.c_int) * most)()
        return array[: self._read(name, type_, array)]

    def fill(self, name: int, blanks: Sequence["Descriptor"]) -> Sequence["Descriptor"]:
        """Read an attribute that is a list of descriptors into `blanks`, and give the ones used."""
        array = (ctypes.c_void_p * len(blanks))(*(blank.pointer for blank in blanks))
        return blanks[: self._read(name, Type.DESCRIPTOR, array)]

    def _read(self, name: int, type_: Type, array: Any) -> int:
        count = ctypes.c_int64()
        _call("cudnnBackendGetAttribute", self.pointer, name, type_, len(array), ctypes.byref(count), array)
        return count.value

    def __del__(self) -> None:
        if self.pointer:
            self._destroy(self.pointer)
