"""The commands and their flags. A flag that is not given is absent, so that a config file can set it."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from sffda import __version__
from sffda.cli import commands
from sffda.config.captioning import CaptionOptions
from sffda.config.data import DataOptions
from sffda.config.methods import from_file, names_a_file
from sffda.config.options import flag
from sffda.config.schedules import SCHEDULES
from sffda.config.settings import DEFAULT_SOURCE_BACKBONE, METHOD_FIELDS, RunOptions
from sffda.config.training import TrainingArguments
from sffda.errors import UserError, suggestion

_FIELDS = RunOptions.model_fields | TrainingArguments.model_fields | METHOD_FIELDS
_DATA, _CAPTIONING, _TRAINING = (group.model_fields for group in (DataOptions, CaptionOptions, TrainingArguments))
_INPUTS = _DATA | _CAPTIONING
_COMMON = (
    "classes",
    "output",
    "overwrite",
    "template",
    "model",
    "captions",
    "labels",
    "class_prior",
    "unknown",
    "device",
)
_IMAGES = "Folders of images, images, list files, archives, parquet or a Hub id."
_CONFIG = "YAML with any of these options, such as a run.yaml, or a packaged config. Later ones override earlier ones."


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            word = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
            fix = suggestion(word, self._option_string_actions, f"See {self.prog} --help.")
            raise UserError(f"Unknown {'option' if word.startswith('-') else 'argument'} {word!r}. {fix}")
        return parsed, unknown


def build_parser(words: Sequence[str] = ()) -> argparse.ArgumentParser:
    """If the command line `words` name a method in a file, its options become flags too."""
    parser = _Parser(prog="sffda", description="Adapt CLIP or SigLIP to your own unlabeled images.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., None]) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(run.__name__.replace("_", "-"), help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(command=run)
        return subparser

    objective = METHOD_FIELDS | _own_fields(words)
    adapt = command(commands.adapt)
    adapt.usage = "%(prog)s [DATA ...] [--classes NAMES] [--output DIR] [options]"
    adapt.add_argument("data", nargs="*", metavar="DATA", help=_FIELDS["data"].description)
    _add_flags(adapt.add_argument_group("what most runs need"), _named(*_COMMON))
    others = adapt.add_argument_group("other options of a run")
    others.add_argument("--config", action="append", metavar="FILE", help=_CONFIG)
    _add_flags(others, _named(*(name for name in RunOptions.model_fields if name not in {"data", *_INPUTS, *_COMMON})))
    groups = {"data": _DATA, "captioning": _CAPTIONING, "training": _TRAINING, "objective": objective}
    _add_groups(adapt, **{title: _without(fields, _COMMON) for title, fields in groups.items()})

    predict = command(commands.predict)
    evaluate = command(commands.evaluate)
    for subparser in (predict, evaluate):
        subparser.add_argument("model", metavar="MODEL", help="An adapted model, a classifier, or a stock backbone.")
        subparser.add_argument("data", nargs="+", metavar="DATA", help=_IMAGES)
        _add_flags(subparser, _named("classes", "template", "precision", "device"))
        _add_groups(subparser, data=_DATA, captioning=_CAPTIONING)
    predict.add_argument("--output", type=Path, metavar="FILE", help="Write the predictions here, not to stdout.")
    predict.add_argument("--format", choices=["csv", "label-studio"], default="csv", help="Default: csv.")
    predict.add_argument(
        "--overwrite", action="store_true", help="Write even over another file, which is then renamed."
    )
    evaluate.add_argument("--labels", metavar="FILE", help="A CSV of file_name and label, such as to-check.csv.")
    evaluate.add_argument("--against", metavar="MODEL", help="Compare with this model, not with zero-shot.")
    evaluate.add_argument("--to-label", metavar="FILE", help="Write a sample of the images on which the two differ.")

    caption = command(commands.caption)
    caption.add_argument("data", nargs="+", metavar="DATA", help=_IMAGES)
    caption.add_argument(
        "--output", type=Path, required=True, metavar="FILE", help="The JSONL file to write or add to."
    )
    _add_flags(caption, _CAPTIONING | _named("precision", "device"))
    _add_groups(caption, data=_DATA)

    dataset = command(commands.dataset)
    dataset.add_argument("data", nargs="+", metavar="DATA", help=_IMAGES)
    dataset.add_argument("--output", metavar="DIR", help="The folder for the dataset.")
    dataset.add_argument("--push-to-hub", metavar="REPO", help="The repository to upload it to, images and all.")
    _add_flags(dataset, _named("classes", "public", "overwrite"))
    _add_groups(dataset, data=_DATA)

    push = command(commands.push)
    push.add_argument("model", metavar="MODEL", help="The output folder of a run.")
    push.add_argument("repo_id", metavar="REPO", help="The repository, such as me/pets.")
    _add_flags(push, _named("public"))

    export = command(commands.export)
    export.add_argument("model", metavar="MODEL", help="An adapted model.")
    export.add_argument("data", nargs="?", metavar="DATA", help="Images to fit and check on. By default, the run's.")
    export.add_argument(
        "--format",
        choices=("onnx", "int8", "small", "stock"),
        help="The classifier as ONNX (default), the same in int8, a stock one on a small encoder, or its backbone.",
    )
    export.add_argument("--encoder", metavar="ID", help="That of --format small. By default, facebook/dinov2-small.")
    export.add_argument("--output", required=True, metavar="DIR", help="The folder for the export.")
    _add_flags(export, _named("overwrite"))
    _add_groups(export, data=_DATA)

    def command_on_a_run(run: Callable[..., None]) -> argparse.ArgumentParser:
        subparser = command(run)
        subparser.add_argument("run", metavar="RUN", help="The output folder of a run.")
        subparser.add_argument("data", nargs="?", metavar="DATA", help="Its images, if they have moved.")
        return subparser

    report = command_on_a_run(commands.report)
    report.add_argument("--output", metavar="FILE", help="The page. Default: report.html in the run's folder.")
    report.add_argument("--labels", metavar="FILE", help="A labelled random sample. Default: the run's to-check.csv.")

    suggest = command_on_a_run(commands.suggest)
    suggest.add_argument("--count", type=int, help="How many images. Default: one for each class.")
    suggest.add_argument("--output", type=Path, metavar="FILE", help="Write the CSV here, not to stdout.")
    _add_flags(suggest, _named("device"))

    review = command_on_a_run(commands.review)
    review.add_argument("--labels", metavar="FILE", help="The CSV that keeps the labels. Default: RUN-labels.csv.")
    review.add_argument("--port", type=int, help="Default: a free one.")
    review.add_argument("--browser", action=argparse.BooleanOptionalAction, help="Open the page. Default: yes.")
    _add_flags(review, _named("device"))

    sort = command_on_a_run(commands.sort)
    sort.add_argument("--output", required=True, metavar="DIR", help="A new folder for the copies.")
    sort.add_argument("--min-score", type=float, metavar="SCORE", help="Put images that score less in _unsure.")

    reproduce = command(commands.reproduce)
    reproduce.add_argument("benchmark", metavar="BENCHMARK", help="Such as office-31, office-home or visda.")
    reproduce.add_argument("--table", help="Which of the papers' tables or figures. Default: main.")
    reproduce.add_argument("--root", metavar="DATA", help="A folder of the benchmark's domains, or a Hub dataset.")
    reproduce.add_argument("--captions", metavar="DIR", help="The folder of the domains' caption files.")
    reproduce.add_argument("--output", metavar="DIR", help="The folder for runs and results. Default: sffda-reproduce.")
    for name in ("method", "domain", "backbone", "seed"):
        reproduce.add_argument(flag(name), action="append", help=f"Only this {name}. Repeat it, or use commas.")
    reproduce.add_argument(
        "--dry-run", action="store_true", help="Check the data and list the runs, but train nothing."
    )
    reproduce.add_argument("--keep-weights", action="store_true", help="Keep each run's checkpoint.")
    reproduce.add_argument("--source-backbone", metavar="MODEL", help="What dpc's source models start from.")
    changes = _without(_named("model") | _TRAINING | objective, ["seed"])
    _add_flags(reproduce.add_argument_group("changes to the paper's settings"), changes, defaults=False)

    source = command(commands.source_model)
    source.add_argument("data", metavar="DATA", help="Labelled images, such as a folder with a subfolder a class.")
    source.add_argument("--output", required=True, metavar="DIR", help="The folder for the classifier.")
    source.add_argument("--model", help=f"The pretrained classifier. Default: {DEFAULT_SOURCE_BACKBONE}.")
    _add_flags(source, _named("classes", "overwrite"))
    _add_groups(source, data=_DATA)
    unused = "head_epochs", "head_learning_rate", "evaluate_every", "compile"
    tuning = source.add_argument_group("fine-tuning, which follows only with --epochs")
    _add_flags(tuning, _without(_TRAINING, unused), defaults=False)

    command(commands.cache).add_argument("--clear", action="store_true", help="Delete all that it holds.")
    return parser


def _own_fields(words: Sequence[str]) -> dict[str, FieldInfo]:
    pairs = pairwise(part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word]))
    files = [name for option, value in pairs if option == "--method" for name in value.split(",") if names_a_file(name)]
    fields = {name: field for file in files for name, field in from_file(file).options.model_fields.items()}
    return {name: field for name, field in fields.items() if name not in _FIELDS}


def _named(*names: str) -> dict[str, FieldInfo]:
    return {name: _FIELDS[name] for name in names}


def _without(fields: Mapping[str, FieldInfo], names: Sequence[str]) -> dict[str, FieldInfo]:
    return {name: field for name, field in fields.items() if name not in names}


def _add_groups(parser: argparse.ArgumentParser, **groups: Mapping[str, FieldInfo]) -> None:
    for title, fields in groups.items():
        _add_flags(parser.add_argument_group(title), fields)


def _add_flags(parser: argparse._ActionsContainer, fields: Mapping[str, FieldInfo], defaults: bool = True) -> None:
    for name, field in fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
        options: dict[str, Any] = {"choices": choices} if choices else {"metavar": name.rpartition("_")[2].upper()}
        if bool in kinds:
            options = {"action": argparse.BooleanOptionalAction}
        elif name in ("template", "filter", "labels"):
            options["action"] = "append"
        default = ", ".join(f"{values[name]} for {train}" for train, values in SCHEDULES.items() if name in values)
        default = default or (field.default if field.default is not None and field.annotation is not bool else "")
        text = (field.description or "") + (f" Default: {default}." if defaults and default != "" else "")
        parser.add_argument(flag(name), help=text.replace("%", "%%"), **options)
