"""The parts of the page, from a run's saved files and from its models."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from sffda.classifiers import DpcForImageClassification, SffdaForImageClassification
from sffda.data.images import decode
from sffda.data.labels import OTHER, read_labels
from sffda.data.prompts import spoken
from sffda.data.target import Target
from sffda.errors import UserError
from sffda.evaluation import checks
from sffda.evaluation.captions import similarity_accuracy
from sffda.evaluation.measured import measure
from sffda.fast.towers import FastImageEncoder
from sffda.features.extraction import image_stream
from sffda.features.streams import TextStream
from sffda.methods.activation import tower_grad_cam
from sffda.methods.dpc.masking import LossMixture, choose_patches, pseudo_labels, read
from sffda.reporting import pictures, plots

SHOWN_IMAGES = 24
SHOWN_MAPS = 6
SHOWN_CLASSES = 40
SHOWN_A_CLASS = 4
_TITLES = {
    "pseudo_label_accuracy": "Pseudo-label accuracy, %",
    "staleness": "Prototype staleness (Eq. 17)",
    "teacher_kl": "Teacher KL (Eq. 18)",
}


def curves(metrics: dict[str, Any]) -> list[str]:
    losses = metrics["losses"]
    epochs = metrics.get("epochs", [])
    charts = []
    if losses:
        charts.append(plots.lines({name: [step[name] for step in losses] for name in losses[0]}, "step", "Losses"))
    for name, values in metrics.get("curves", {}).items():
        across = "epoch" if name == "pseudo_label_accuracy" else "step"
        charts.append(plots.lines({name: values}, across, _TITLES.get(name, name.replace("_", " ").capitalize())))
    if epochs:
        heads = {head: [each[head]["accuracy"] for each in epochs] for head in epochs[0] if head != "epoch"}
        charts.append(plots.lines(heads, "epoch", "Accuracy, %", [each["epoch"] for each in epochs]))
    return charts


@dataclass(frozen=True)
class Answers:
    """A run's predictions.csv, row for row with the images of `target`. The `scored` rows were not learned from."""

    target: Target
    rows: list[dict[str, Any]]
    class_names: list[str]
    labels: list[int | None]
    scored: list[int]

    def measured(self, sample: Path | None, open_set: bool) -> dict[str, Any] | None:
        """By the labels of a random `sample`, or else by DATA's own if every image has one."""
        names = self.class_names if open_set else [*self.class_names, OTHER]
        file = read_labels(sample, self.target, self.class_names) if sample else None
        if file and file.is_sheet:
            raise UserError(f"{sample} is no random sample, so it cannot measure accuracy. Fill in to-check.csv.")
        labels = file.labels if file else self.labels
        truth = {row: names[min(label, len(names) - 1)] for row in self.scored if (label := labels[row]) is not None}
        columns = [{row: self.rows[row][name] for row in self.scored} for name in ("label", "score", "zero_shot")]
        return (
            measure(columns[0], columns[1], columns[2], truth)
            if truth and (file or len(truth) == len(self.scored))
            else None
        )

    def classes(self) -> list[dict[str, Any]]:
        """The largest classes, each with its most and its least certain images."""
        members = defaultdict(list)
        for row in reversed(self.least_certain()):
            members[self.rows[row]["label"]].append(row)
        largest = sorted(members.items(), key=lambda item: -len(item[1]))[:SHOWN_CLASSES]
        return [
            {
                "name": name,
                "count": len(rows),
                "most": self.cards(rows[:SHOWN_A_CLASS]),
                "least": self.cards(rows[SHOWN_A_CLASS:][-SHOWN_A_CLASS:]),
            }
            for name, rows in largest
        ]

    def counts(self) -> str:
        """Of the classes that changed most, if there are too many to show."""
        before, after = (Counter(row[column] for row in self.rows) for column in ("zero_shot", "label"))
        shown = set(sorted(self.class_names, key=lambda name: -abs(after[name] - before[name]))[:SHOWN_CLASSES])
        names = [name for name in self.class_names if name in shown]
        return plots.class_counts(names, [before[name] for name in names], [after[name] for name in names])

    def confusion(self) -> str | None:
        """Of the classes that are in most mistakes, if there are too many to show."""
        names = self.class_names
        pairs = Counter(
            (names[label], self.rows[row]["label"]) for row in self.scored if (label := self.labels[row]) is not None
        )
        mistakes = Counter(name for pair in pairs.elements() if pair[0] != pair[1] for name in pair)
        shown = set(sorted(names, key=lambda name: -mistakes[name])[:SHOWN_CLASSES])
        names = [name for name in names if name in shown]
        return plots.confusion(names, np.array([[pairs[a, b] for b in names] for a in names])) if pairs else None

    def changed(self) -> list[int]:
        """In random order, so that any first few are a fair sample."""
        rows = [at for at, row in enumerate(self.rows) if row["label"] != row["zero_shot"]]
        return random.Random(0).sample(rows, len(rows))

    def least_certain(self) -> list[int]:
        return sorted(range(len(self.rows)), key=lambda at: self.rows[at]["score"])

    def cards(self, rows: list[int]) -> list[dict[str, Any]]:
        return [
            self.rows[at]
            | {
                "picture": pictures.thumbnail(decode(self.target.dataset[at]["image"], pictures.SIDE)),
                "truth": None if (label := self.labels[at]) is None else self.class_names[label],
                "caption": self.target.captions[at],
            }
            for at in rows[:SHOWN_IMAGES]
        ]


class Comparison:
    """The backbone and the adapted model, on a `sample` of a run's images. Both are on their device."""

    def __init__(
        self,
        before: SffdaForImageClassification,
        after: SffdaForImageClassification,
        answers: Answers,
        sample: list[int],
    ) -> None:
        self.before = before
        self.after = after
        self.answers = answers
        self.sample = sample
        self.dataset = answers.target.dataset.select(sample)
        self.embeddings = [image_stream(model.vision, self.dataset).embeddings() for model in (before, after)]

    def tsne(self) -> list[str]:
        """Coloured by label where all have one, and otherwise by each model's answer."""
        answers = self.answers
        index = {name: at for at, name in enumerate(answers.class_names)}
        labels = [answers.labels[at] for at in self.sample]
        charts = []
        for embeddings, column, title in zip(self.embeddings, ("zero_shot", "label"), ("Before", "After"), strict=True):
            colours = [index[answers.rows[at][column]] for at in self.sample] if None in labels else labels
            title += f", coloured by {'answer' if None in labels else 'label'}"
            charts += (
                [plots.tsne(embeddings.numpy(), colours, answers.class_names, title)] if len(self.sample) > 5 else []
            )
        return charts

    def captions(self) -> tuple[list[int], dict[str, float | None]]:
        """The captioned images from the worst fit to the best, and Table IX's two similarities."""
        model = self.before
        texts = {row: text for row, text in enumerate(self.dataset["caption"][:]) if text}
        if not texts:
            return [], {}
        rows = list(texts)
        embedded = TextStream(model.text, list(texts.values())).embeddings()
        order = checks.caption_fit(self.embeddings[0][rows], embedded).argsort().tolist()
        labels = [self.answers.labels[self.sample[row]] for row in rows]
        names = TextStream(model.text, list(map(spoken, model.class_names))).embeddings()
        anchors = {"class_name_similarity": names, "prompted_class_similarity": model.prototypes.cpu()}
        similarities = {name: similarity_accuracy(embedded, each, labels) for name, each in anchors.items()}
        return [self.sample[rows[at]] for at in order], similarities

    def grad_cams(self, rows: list[int]) -> list[dict[str, Any]]:
        """Each model's map for its own answer, if the backbone shows its patch tokens."""
        if not isinstance(self.after.vision, FastImageEncoder):
            return []
        rows = rows[:SHOWN_MAPS]
        cards = self.answers.cards(rows)
        pixels = self._pixels(rows)
        for name, model in (("before", self.before), ("after", self.after)):
            labels = model.image_head(model.encode_images(pixels)).argmax(dim=1)
            heats = tower_grad_cam(model.vision, pixels, model.image_head, labels)
            for card, image, heat, label in zip(cards, pixels, heats, labels.tolist(), strict=True):
                card[name] = {"picture": pictures.with_heat(image, heat), "label": model.class_names[label]}
        return cards

    def masks(self, threshold: float, share: float) -> list[dict[str, Any]]:
        """The masks that DPC would now give its most and its least trusted images."""
        model = self.after
        assert isinstance(model, DpcForImageClassification)
        source = image_stream(model.source_encoder, self.dataset).embeddings().to(model.device)
        _, losses = pseudo_labels(model, source, model.image_head(self.embeddings[1].to(model.device)))
        mixture = LossMixture().to(model.device)
        order = losses.argsort().tolist()
        mixture.fit(losses)
        rows = [self.sample[at] for at in dict.fromkeys(order[: SHOWN_MAPS // 2] + order[-SHOWN_MAPS // 2 :])]
        pixels = self._pixels(rows)
        reading = read(model, pixels, pixels, model.prototypes)
        trusted = mixture(reading.losses) > threshold
        parts = pixels, reading.activation, choose_patches(reading.activation, trusted, share), trusted.tolist()
        return [
            card
            | {"heat": pictures.with_heat(image, heat), "masked": pictures.with_mask(image, mask), "trusted": trust}
            for card, image, heat, mask, trust in zip(self.answers.cards(rows), *parts, strict=True)
        ]

    def _pixels(self, rows: list[int]) -> Tensor:
        return image_stream(self.after.vision, self.answers.target.dataset.select(rows)).load(range(len(rows)))
