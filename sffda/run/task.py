"""What a run is to tell apart, and the model that it starts from."""

import logging
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sffda.classifiers import DpcForImageClassification, SffdaForImageClassification
from sffda.config.settings import RunOptions, Settings
from sffda.data import demo
from sffda.data.classes import class_finder, match_classes
from sffda.data.labels import OTHER, label_finder, labels_to_learn
from sffda.data.priors import read_prior
from sffda.data.prompts import UNKNOWN
from sffda.data.sources import load_target
from sffda.data.target import Target, concatenate
from sffda.errors import UserError
from sffda.evaluation import checks
from sffda.hub.loading import load_backbone, load_classifier, source_classes

log = logging.getLogger(__name__)

EXAMPLES = "--examples"  # the folder under which those images are named


@dataclass(frozen=True)
class Task:
    """The classes, and what the user knows about them.

    Attributes:
        answers: The class names, and then "unknown" if that may be an answer.
        labels: The classes to learn from, by row of the target and then of the examples.
        trains: Whether the run may change the backbone.
    """

    names: list[str]
    prompts: list[list[str]]
    answers: list[str]
    class_prior: Tensor | None
    labels: dict[int, int]
    examples: Target | None
    trains: bool

    @property
    def open_set(self) -> bool:
        return len(self.answers) > len(self.names)

    @classmethod
    def of(cls, settings: Settings, target: Target) -> Self:
        """It decodes no image and loads no weights, so it reports a mistake early."""
        options = settings.run
        if options.streaming and settings.entry:
            raise UserError("Training reads images out of order, and a stream cannot. Leave out --streaming.")
        source = source_classes(options.source_model) if options.source_model else None
        # The classes are a source model's, unless the data names one that it lacks, which is then reported.
        covers = source and (options.open_set or None not in map(class_finder(source), target.class_names))
        examples = load_target(options.examples).keyed() if options.examples else None
        implied = source if covers else demo.CLASSES if options.data is None else None
        shown = [name for name in examples.class_names if name.lower() != OTHER] if examples else []
        implied = implied or (shown if None in map(class_finder(target.class_names), shown) else None)
        classes = target.classes(implied if options.classes is None else options.classes)
        names = classes.names
        if source:
            match_classes(names, source)
        labels = labels_to_learn(options.labels, target, names) if options.labels else {}
        labels |= enumerate(_example_labels(examples, names) if examples else [], start=len(target))
        open_set = options.open_set or len(names) in labels.values()
        if open_set and class_finder(names)(UNKNOWN) is not None:
            raise UserError(f"With --unknown, no class may be named {UNKNOWN!r}. Give the others with --classes.")
        answers = [*names, UNKNOWN] if open_set else names
        target.labels(answers, open_set)  # They only score, but may be ambiguous.
        if settings.entry and reads_captions(settings) and not options.makes_captions:
            _require_captions(target, settings)
        prompts = classes.prompts(options.template or (demo.TEMPLATE if options.data is None else None))
        prior = None if options.class_prior is None else torch.tensor(read_prior(options.class_prior, names))
        return cls(names, prompts, answers, prior, labels, examples, bool(settings.entry))

    def with_examples(self, target: Target) -> Target:
        if self.examples is None:
            return target
        joined = concatenate([target, self.examples], ["", EXAMPLES], distinct=False)
        return joined.keyed() if target.is_keyed else joined

    def load_model(self, options: RunOptions, device: torch.device) -> SffdaForImageClassification:
        model = load_backbone(
            options.model,
            self.names,
            self.prompts,
            device,
            stretch=options.resize == "stretch",
            imagenet_statistics=options.normalize == "imagenet",
        )
        _check_classes(model)
        if not options.source_model:
            return model
        source = load_classifier(options.source_model)
        return DpcForImageClassification.join(model, source, match_classes(self.names, source.class_names))


def reads_captions(settings: Settings) -> bool:
    return settings.entry.build(**settings.method).needs_captions if settings.entry else settings.run.method == "auto"


def _require_captions(target: Target, settings: Settings) -> None:
    if sum(map(bool, target.captions)) < 2:
        fix = "Give them with --captions FILE, make them with --captioner default, or leave out --method."
        raise UserError(f"The method {settings.method_name} needs captions. {fix}")


def _example_labels(examples: Target, names: list[str]) -> list[int]:
    find = label_finder(names)
    labels = []
    for file_name in examples.file_names:
        found = [label for folder in file_name.split("/")[:-1] if (label := find(folder)) is not None]
        if not found:
            raise UserError(f"The example {file_name!r} is in no folder that names a class. Move it, or add its class.")
        labels.append(found[0])
    return labels


def _check_classes(model: SffdaForImageClassification) -> None:
    names = model.class_names
    pairs = [
        (cosine, names[first], names[second]) for cosine, first, second in checks.similar_classes(model.prototypes)
    ]
    if same := [f"{first!r} and {second!r}" for cosine, first, second in pairs if cosine >= checks.SAME_COSINE]:
        raise UserError(
            f"The text encoder cannot tell apart {'; '.join(same[:5])}. "
            "Reword them in plain English, in a --classes JSON file from label to wording."
        )
    for _, first, second in pairs[:10]:
        log.warning("The text encoder can hardly tell %r from %r. Consider rewording one.", first, second)
