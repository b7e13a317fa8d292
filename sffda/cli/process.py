"""Process-wide settings. They belong to the command; `import sffda` changes none of them."""

import atexit
import ctypes
import gc
import io
import logging
import os
import platform
import re
import sys
from contextlib import suppress

# from glibc's malloc.h
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def prepare_process() -> None:
    """Import the libraries and set up logging. A command calls it once its arguments have been accepted."""
    log = logging.getLogger("sffda")
    log.handlers = [logging.StreamHandler()]
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Results hold file names, which a legacy code page may lack.
        sys.stdout.reconfigure(encoding="utf-8")

    atexit.register(_silence_teardown)  # before the libraries' own handlers, so that it runs after them
    gc.disable()  # The imports make a million lasting objects, which the collector would walk again and again.
    import datasets
    import huggingface_hub.utils
    import transformers

    import sffda.classifiers  # noqa: F401

    gc.freeze()
    gc.enable()
    use_all_cores()

    log.setLevel(logging.INFO if is_main() else logging.ERROR)
    logging.getLogger("huggingface_hub").setLevel(
        logging.ERROR
    )  # It reports each retry of what then fails in one line.

    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not huggingface_hub.constants.HF_HUB_DISABLE_PROGRESS_BARS:
        huggingface_hub.utils.enable_progress_bars()  # Downloads are slow enough to deserve theirs.


def _silence_teardown() -> None:
    """Triton would report the frozen objects as leaks, and collecting them would add a second to each command."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def is_main() -> bool:
    from sffda import distributed

    return distributed.is_main()


def use_all_cores() -> None:
    """`accelerate launch` sets OMP_NUM_THREADS to 1 unasked. Undo that, and share the cores between its processes."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or "ACCELERATE_DYNAMO_BACKEND" not in os.environ:
        return
    import psutil
    import torch

    with suppress(psutil.Error):
        launcher = psutil.Process(os.getppid())
        if "OMP_NUM_THREADS" in launcher.environ() or re.search("threads.per.process", " ".join(launcher.cmdline())):
            return
        cores = psutil.cpu_count(logical=False) or 1
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
        torch.set_num_threads(max(min(cores, allowed) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1))


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, which would zero it again on the next step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
