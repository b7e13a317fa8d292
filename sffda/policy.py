"""Which fits a run makes. Nothing here sees a label."""

from dataclasses import dataclass, field

import datasets
from torch import Tensor

from sffda.analysis.predictions import Embeddings, Predictions, predict_heads
from sffda.data.target import Target
from sffda.errors import UserError
from sffda.methods import METHODS
from sffda.models import SffdaForImageClassification
from sffda.settings import Settings
from sffda.training.encoding import embed_captions
from sffda.training.streams import ImageStream
from sffda.training.trainer import Trainer


@dataclass(frozen=True)
class Outcome:
    """The method that made the model, each head's predictions, and each training step's losses."""

    method: str
    heads: dict[str, Predictions]
    losses: list[dict[str, float]] = field(default_factory=list)

    @property
    def final(self) -> Predictions:
        """What goes into predictions.csv: the last head, which knows the most."""
        return list(self.heads.values())[-1]


def check_inputs(settings: Settings, target: Target) -> None:
    method = settings.run.method
    if method in METHODS and sum(map(bool, target.captions)) < 2:
        raise UserError(f"The method {method} needs captions. Give them with --captions FILE.")


def may_train(settings: Settings, target: Target) -> bool:
    return settings.run.method in METHODS


def fit(model: SffdaForImageClassification, dataset: datasets.Dataset, images: Tensor, settings: Settings) -> Outcome:
    """Adapt the model in place. `images` are the dataset's zero-shot embeddings."""
    method = settings.run.method
    if method not in METHODS:
        return Outcome(method, predict_heads(model, Embeddings(images)))
    losses = Trainer(model, METHODS[method].build(**settings.method), settings.training, train_dataset=dataset).train()
    tuned = Embeddings(ImageStream(model, dataset).embeddings(), *embed_captions(model, dataset["caption"][:]))
    return Outcome(method, predict_heads(model, tuned), losses)
