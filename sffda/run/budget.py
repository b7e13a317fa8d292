"""How many images the solver may take at once."""

import psutil
import torch

from sffda import distributed
from sffda.classifiers import SffdaForImageClassification
from sffda.encoders.base import Encoder

BUDGET_BYTES = 3_000_000_000  # The same on most machines, so that they all draw the same sample.
MEMORY_SHARE = 0.4  # of a smaller machine's or GPU's
FEATURE_COPIES = 5
CLASS_TABLES = 16  # each with a number for every image and class


def images_in_budget(model: SffdaForImageClassification, second: Encoder | None) -> int:
    """The same in every process."""
    width = sum(encoder.dim for encoder in (*model.image_encoders.values(), second) if encoder)
    memories = [psutil.virtual_memory().total]
    if model.device.type == "cuda":
        memories.append(torch.cuda.get_device_properties(model.device).total_memory)
    budget = min(BUDGET_BYTES, MEMORY_SHARE * min(distributed.gathered(min(memories))))
    return max(int(budget / (4 * (FEATURE_COPIES * width + CLASS_TABLES * len(model.prototypes)))), 2)
