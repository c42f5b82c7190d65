"""Giving a host's freed memory back to the system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """Empties glibc's pools, in which loading and compiling leave hundreds of megabytes that no step reuses."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
