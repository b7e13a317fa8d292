"""How many images the solver may take at once."""

import psutil
import torch

from sffda.hardware import Hardware

BUDGET_BYTES = 4_000_000_000  # The same on most machines, so that they all draw the same sample.
MEMORY_SHARE = 0.4  # of a smaller machine's or GPU's
FEATURE_COPIES = 5
CLASS_TABLES = 16  # each with a number for every image and class


def images_in_budget(width: int, classes: int, hardware: Hardware) -> int:
    """For features of this total `width`."""
    memories = [psutil.virtual_memory().total]
    if hardware.device.type == "cuda":
        memories.append(torch.cuda.get_device_properties(hardware.device).total_memory)
    budget = min(BUDGET_BYTES, MEMORY_SHARE * min(memories))
    return max(int(budget / (4 * (FEATURE_COPIES * width + CLASS_TABLES * classes))), 2)
