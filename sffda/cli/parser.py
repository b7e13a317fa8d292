"""The commands and their flags. A flag that is not given is absent, so that a config file can set it."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from sffda import __version__
from sffda.cli import commands
from sffda.errors import UserError, suggestion
from sffda.settings import METHOD_FIELDS, RunOptions
from sffda.training.arguments import SCHEDULES, TrainingArguments

_FIELDS = RunOptions.model_fields | TrainingArguments.model_fields | METHOD_FIELDS
_INPUT_FLAGS = ("root", "captions", "classes", "template", "precision")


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


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sffda", description="Adapt CLIP or SigLIP to your own unlabeled images.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., None]) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(command=run)
        return subparser

    adapt = command(commands.adapt)
    adapt.add_argument("data", nargs="?", metavar="DATA", help=_FIELDS["data"].description)
    adapt.add_argument("--config", metavar="FILE", help="YAML with any of these options, such as an earlier run.yaml.")
    _add_flags(adapt, {name: field for name, field in RunOptions.model_fields.items() if name != "data"})
    _add_flags(adapt.add_argument_group("training"), TrainingArguments.model_fields)
    _add_flags(adapt.add_argument_group("objective"), METHOD_FIELDS)

    predict, evaluate = command(commands.predict), command(commands.evaluate)
    for subparser in (predict, evaluate):
        subparser.add_argument("model", metavar="MODEL", help="An adapted model, or a stock CLIP or SigLIP.")
        subparser.add_argument("data", metavar="DATA", help="A folder of images, a file that lists them, or one image.")
        _add_flags(subparser, {name: _FIELDS[name] for name in _INPUT_FLAGS})
    predict.add_argument("--output", type=Path, metavar="FILE", help="Write the CSV here, not to stdout.")
    predict.add_argument("--overwrite", action="store_true", help="Replace an output that is not earlier predictions.")
    evaluate.add_argument("--labels", metavar="FILE", help="A CSV of file_name and label, such as to-label.csv.")
    evaluate.add_argument("--against", metavar="MODEL", help="Compare with this model, not with zero-shot.")
    evaluate.add_argument("--to-label", metavar="FILE", help="Write a sample of the images on which the two differ.")

    command(commands.cache).add_argument("--clear", action="store_true", help="Delete all that it holds.")
    return parser


def _add_flags(parser: argparse._ActionsContainer, fields: Mapping[str, FieldInfo]) -> None:
    for name, field in fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
        options: dict[str, Any] = {"choices": choices} if choices else {"metavar": name.rpartition("_")[2].upper()}
        if bool in kinds:
            options = {"action": argparse.BooleanOptionalAction}
        elif name == "template":
            options["action"] = "append"
        default = ", ".join(f"{values[name]} for {train}" for train, values in SCHEDULES.items() if name in values)
        default = default or (field.default if field.default is not None and field.annotation is not bool else "")
        text = f"{field.description} Default: {default}." if default != "" else str(field.description)
        parser.add_argument(f"--{name.replace('_', '-')}", help=text.replace("%", "%%"), **options)
