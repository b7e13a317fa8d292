"""Opening the model that a user names, with one line for each way in which that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from transformers import PreTrainedConfig

from sffda.errors import UserError
from sffda.models import SffdaForImageClassification
from sffda.training.hardware import choose_device


@contextmanager
def _explained(name: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"Cannot load the model {str(name)!r}: {cause}. Check the name, the network and your Hub token."
        ) from error


def is_adapted(name: str | Path) -> bool:
    """Whether the checkpoint is one of ours, not a stock backbone."""
    with _explained(name):
        return PreTrainedConfig.get_config_dict(name)[0].get("model_type") == "sffda"


def load_adapted(name: str | Path) -> SffdaForImageClassification:
    with _explained(name):
        return SffdaForImageClassification.from_pretrained(name)


def load_backbone(name: str | Path, class_names: list[str], prompts: list[list[str]]) -> SffdaForImageClassification:
    device = choose_device()
    with _explained(name):
        return SffdaForImageClassification.from_backbone(name, class_names, class_prompts=prompts, device=device)
