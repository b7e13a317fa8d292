"""What a head says about each image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sffda.models import SffdaForImageClassification


@dataclass(frozen=True)
class Predictions:
    """For each image: its class, that class's probability, the second class, and the head that chose."""

    labels: Tensor
    scores: Tensor
    runners_up: Tensor
    heads: list[str]

    @classmethod
    def from_logits(cls, logits: Tensor, head: str | list[str]) -> Self:
        scores, labels = logits.cpu().softmax(dim=1).topk(2)
        return cls(labels[:, 0], scores[:, 0], labels[:, 1], [head] * len(logits) if isinstance(head, str) else head)

    @classmethod
    def merge(cls, parts: Sequence[Self], order: list[int]) -> Self:
        """The parts end to end, then in `order`."""
        columns = zip(*((part.labels, part.scores, part.runners_up) for part in parts), strict=True)
        labels, scores, runners_up = (torch.cat(column)[order] for column in columns)
        heads = [head for part in parts for head in part.heads]
        return cls(labels, scores, runners_up, [heads[at] for at in order])

    def rows(self, file_names: Sequence[str], class_names: Sequence[str]) -> list[dict[str, str | float]]:
        columns = file_names, self.labels.tolist(), self.scores.tolist(), self.heads, self.runners_up.tolist()
        return [
            {
                "file_name": name,
                "label": class_names[label],
                "score": round(score, 4),
                "head": head,
                "runner_up": class_names[second],
            }
            for name, label, score, head, second in zip(*columns, strict=True)
        ]


@dataclass(frozen=True)
class Embeddings:
    """The [N, d] embeddings of a set's images, and those of its captions with the rows that they belong to."""

    images: Tensor
    captions: Tensor | None = None
    captioned: Sequence[int] = ()


@torch.no_grad()
def head_logits(model: SffdaForImageClassification, embeddings: Embeddings) -> dict[str, Tensor]:
    """Each head's [N, K] logits. The student leaves an image without a caption to the image-only head."""
    images = embeddings.images.to(model.device)
    logits = {"image-only": model.image_head(images).cpu()}
    if model.config.has_student and embeddings.captions is not None:
        rows, logits["student"] = list(embeddings.captioned), logits["image-only"].clone()
        logits["student"][rows] = model.student_head(images[rows], embeddings.captions.to(model.device)).cpu()
    return logits


def predict_heads(model: SffdaForImageClassification, embeddings: Embeddings) -> dict[str, Predictions]:
    captioned, rows = set(embeddings.captioned), range(len(embeddings.images))
    return {
        head: Predictions.from_logits(logits, [head if row in captioned else "image-only" for row in rows])
        for head, logits in head_logits(model, embeddings).items()
    }
