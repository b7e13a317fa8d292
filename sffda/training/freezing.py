"""Which weights a run trains."""

from torch import nn

from sffda.models import SffdaForImageClassification
from sffda.training.arguments import TrainingArguments


def split_towers(model: SffdaForImageClassification, args: TrainingArguments) -> None:
    """Set where each tower's frozen stem ends."""
    for tower in (model.vision, model.text):
        tower.split = max(len(tower.blocks) - args.tail_blocks, 0) if args.train == "tail" else None


def tower_parameters(model: SffdaForImageClassification) -> list[nn.Parameter]:
    """The pretrained weights that train: all that follow the stem, except on the text side the blocks alone.

    As in the authors' code, the token embeddings, final text norm, text projection and logit scale stay fixed.
    """
    vision, text = model.vision, model.text
    entry = vision.entry if vision.split is None else []
    return list(
        nn.ModuleList([*entry, *vision.blocks[vision.split :], *vision.exit, *text.blocks[text.split :]]).parameters()
    )
