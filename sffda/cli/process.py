"""Process-wide settings. They belong to the command; `import sffda` changes none of them."""

import ctypes
import logging
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def prepare_process() -> None:
    log = logging.getLogger("sffda")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    keep_freed_memory()


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, which would zero it again on the next step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
