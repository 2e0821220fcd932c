"""The allocators that programs commonly bring."""

import ctypes.util

from .lab import Unavailable

ALLOCATORS = ("glibc", "tcmalloc_minimal", "jemalloc")


def using_allocator(name: str) -> dict[str, str]:
    """The environment that makes a program use it."""
    if name == "glibc":
        return {}
    library = ctypes.util.find_library(name)
    if not library:
        raise Unavailable(f"lib{name} is not installed")
    return {"LD_PRELOAD": library}
