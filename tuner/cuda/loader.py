"""Asking the dynamic loader which files this process has loaded."""

import ctypes
import os
from pathlib import Path

_LINK_MAP, _ORIGIN = 2, 6  # requests to dlinfo
_MOST_PATH_BYTES = 4096


def loaded_file(name: str) -> Path | None:
    """The file that a name such as `libcudnn.so.9` stands for here: the first that was loaded under it."""
    try:
        handle = ctypes.c_void_p(ctypes.CDLL(name, os.RTLD_NOLOAD)._handle)
    except OSError:
        return None
    dlinfo = ctypes.CDLL("libdl.so.2").dlinfo
    link_map, folder = ctypes.POINTER(ctypes.c_char_p)(), ctypes.create_string_buffer(_MOST_PATH_BYTES)
    dlinfo(handle, _LINK_MAP, ctypes.byref(link_map))
    dlinfo(handle, _ORIGIN, folder)
    # A link map's second field is the path as it was given, which may be relative.
    return Path(os.fsdecode(folder.value), os.path.basename(os.fsdecode(link_map[1])))


def load_beside(name: str, *patterns: str) -> list[str]:
    """Load the matching files in the folder of a loaded library, and give their names.

    A library that opens these by name then gets them, whatever LD_LIBRARY_PATH holds.
    """
    file = loaded_file(name)
    paths = [path for pattern in patterns for path in sorted(file.parent.glob(pattern))] if file else []
    for path in paths:
        if not loaded_file(path.name):
            ctypes.CDLL(str(path))
    return [path.name for path in paths]
