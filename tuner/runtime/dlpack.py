"""FP8 arrays through DLPack. CuPy holds them but does not know their codes, so they pass it as bytes."""

import ctypes
from typing import Any

_UNSIGNED = 1  # kDLUInt
_CODES = {"float8_e4m3fn": 10, "float8_e5m2": 12}
_NAMES = {code: name for name, code in _CODES.items()}
# Where the dtype's code lies, by the name of the capsule: in a DLManagedTensor, or a versioned one.
_OFFSETS_BYTES = {b"dltensor": 20, b"dltensor_versioned": 52}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class AsBytes:
    """Exports an array, as uint8 if it is FP8. Then `dtype` says which it was."""

    def __init__(self, array: Any) -> None:
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__
        self.dtype: str | None = None

    def __dlpack__(self, **options: Any) -> Any:
        code = _code_in(capsule := self._array.__dlpack__(**options))
        if code.value in _NAMES:
            self.dtype, code.value = _NAMES[code.value], _UNSIGNED
        return capsule


class _AsFloat8:
    def __init__(self, array: Any) -> None:
        self._bytes, self._code = array.view("uint8"), _CODES[array.dtype.name]
        self.__dlpack_device__ = self._bytes.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        _code_in(capsule := self._bytes.__dlpack__(**options)).value = self._code
        return capsule


def exportable(array: Any) -> Any:
    """A CuPy array, for another library's `from_dlpack`."""
    return _AsFloat8(array) if array.dtype.name in _CODES else array


def _code_in(capsule: Any) -> ctypes.c_uint8:
    name = _name_of(capsule)
    return ctypes.c_uint8.from_address(_pointer_of(capsule, name) + _OFFSETS_BYTES[name])
