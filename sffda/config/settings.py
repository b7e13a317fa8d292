"""Everything that `adapt` can be asked, from keywords, flags or YAML. This module does not import torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator

from sffda.config.captioning import CaptionOptions
from sffda.config.data import IN_MEMORY, DataOptions, is_hub_id
from sffda.config.files import read_config
from sffda.config.methods import METHODS, Entry, from_file, names_a_file
from sffda.config.options import LocalPath, Texts, flag
from sffda.config.training import TrainingArguments
from sffda.errors import UserError, suggestion

DEFAULT_MODEL = "google/siglip2-base-patch16-224"
DEFAULT_SECOND_MODEL = "facebook/dinov2-small"
DEFAULT_SOURCE_BACKBONE = "google/vit-base-patch16-224"
DEMO_METHOD = "dssg-pac"
PRIVATE = "<private>"  # what a pushed run.yaml says for a path or an address
SOLVED_METHODS = ("auto", "graph-mixture")
METHOD_NAMES = (*SOLVED_METHODS, *METHODS, "zero-shot")

Configs = str | Path | Sequence[str | Path] | None
ModelName = Annotated[str, BeforeValidator(str)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


class InputOptions(CaptionOptions, DataOptions):
    """What goes with DATA, and how the captions that it lacks are made."""

    @property
    def data_options(self) -> dict[str, Any]:
        return self.model_dump(include=set(DataOptions.model_fields))


class RunOptions(InputOptions):
    """What to adapt, on which images, and where to put it."""

    data: str | Path | list[str | Path] | None = None
    """Folders of images, images, list files, archives, parquet or a Hub id. Without any, the built-in demo runs."""

    classes: str | LocalPath | list[str] | dict[str, str | list[str]] | None = None
    """Class names, as a,b,c or a file. By default, the names of the subfolders."""

    template: Texts | None = Field(None, min_length=1)
    """The prompt, with {} for the class: "an image of a {}" by default. Repeat the flag to average several."""

    model: ModelName = DEFAULT_MODEL
    """The backbone: a CLIP or SigLIP of transformers or open_clip, as a Hub id or a folder, or RN50 or RN101."""

    second_model: ModelName | None = Field(
        None,
        description=f"A second, vision-only encoder for the default method, or none. Default: {DEFAULT_SECOND_MODEL}.",
    )

    source_model: ModelName | None = None
    """For dpc: an image classifier trained on a source domain, such as the output of sffda source-model."""

    resize: Literal["backbone", "stretch"] = "backbone"
    """Fit images as the backbone's processor does, or stretch them to a square as DSSG's authors do."""

    normalize: Literal["backbone", "imagenet"] = "backbone"
    """Normalise pixels with the backbone's mean and deviation, or with ImageNet's as DSSG's authors do on VisDA."""

    method: str = Field(
        "auto",
        description=f"auto is graph-mixture, with captions. Others: {', '.join(METHOD_NAMES[1:])}, or FILE.py:CLASS.",
    )

    labels: Annotated[list[LocalPath] | dict[ModelName, str] | None, BeforeValidator(_listed)] = None
    """A CSV of file_name and label, for a few images, to learn from. Repeat the flag for more files."""

    examples: LocalPath | None = None
    """Further images to learn from, in a subfolder for each class. They are not part of the results."""

    class_prior: str | LocalPath | dict[str, str | float] | None = None
    """`uniform`, or a file of each class's share. By default nothing is assumed."""

    unknown: bool = False
    """Some images may be of none of the classes. Keep those out of training, and answer "unknown" for them."""

    expect_unknown: bool = False
    """As --unknown, if you know that a large share are. It rejects many images even from a clean set."""

    max_images: int | None = Field(None, ge=2)
    """Adapt on a seeded sample of this many images, by default as many as suit the memory. All are still predicted."""

    teacher_error: tuple[float, float] | None = None
    """LOW,HIGH in percent: what you know of the image-only head's error, for the student's risk certificate."""

    keep_collapsed: bool = False
    """Score and save a run whose training collapsed, as an ablation needs. By default that is an error."""

    output: LocalPath | None = None
    """The folder for the checkpoint and its results. The command's default is sffda-output."""

    overwrite: bool = False
    """Replace an earlier result. Files that sffda did not write, or that have changed since, are kept."""

    push_to_hub: str | None = None
    """The repository, such as me/pets, to upload the checkpoint to."""

    public: bool = False
    """Allow a public repository, and make a new one public."""

    @property
    def open_set(self) -> bool:
        return self.unknown or self.expect_unknown

    @field_validator("data")
    @classmethod
    def _located(cls, data: Any) -> Any:
        if isinstance(data, list):
            if not data:
                raise ValueError("give at least one image")
            return [cls._located(part) for part in data] if len(data) > 1 else cls._located(data[0])
        return data if data in (None, IN_MEMORY) or is_hub_id(data) else Path(data).expanduser().absolute()

    @field_validator("teacher_error", mode="before")
    @classmethod
    def _interval(cls, value: Any) -> Any:
        ends = value.split(",") if isinstance(value, str) else value
        if ends is not None and not (len(ends) == 2 and 0 <= float(ends[0]) <= float(ends[1]) <= 100):
            raise ValueError("give two percentages in rising order, such as 5,12")
        return ends


METHOD_FIELDS = {
    name: field
    for entry in METHODS.values()
    for name, field in entry.options.model_fields.items()
    if name not in entry.preset
}
_PATHS_OR_NAMES = (
    "classes",
    "class_prior",
    "model",
    "second_model",
    "source_model",
    "captioner",
)  # a path only if one exists
_NEED_A_FLAG = {
    "endpoint": "sends your images to a server",
    "key_variable": "sends a key to a server",
    "report_to": "sends the losses to a tracker",
    "push_to_hub": "uploads the model",
    "public": "publishes the model",
    "overwrite": "replaces an earlier result",
    "method": "runs the code in a file",
}
_FOR_ONE_RUN = {"overwrite", "push_to_hub", "public", "device"}  # A replay must not do these unasked.


@dataclass(frozen=True)
class Settings:
    """One flat set of names, sorted into its three groups. `entry` is the named method's, if it trains."""

    run: RunOptions
    training: TrainingArguments
    method: dict[str, Any]
    entry: Entry | None = None

    @classmethod
    def gather(cls, options: dict[str, Any], config: Configs = None, defaults: dict[str, Any] | None = None) -> Self:
        """Options override the configs, of which the last counts most, and these override the defaults."""
        values = _completed((defaults or {}) | _read(config, options) | options, defaults or {})
        run = {name: values.pop(name) for name in RunOptions.model_fields if name in values}
        if run.get("data") is None:
            run.setdefault("method", DEMO_METHOD)
        run_options = RunOptions(**run)
        entry = _entry(run_options.method)
        taken = entry or METHODS["dssg-pac"]  # whose options the run.yaml of any earlier run may hold
        known = {*RunOptions.model_fields, *TrainingArguments.model_fields, *METHOD_FIELDS}
        for name in values.keys() - known - (taken.options.model_fields.keys() - taken.preset.keys()):
            raise UserError(f"Unknown option {name!r}. {suggestion(name, known, 'See sffda adapt --help.')}")
        training = {name: values.pop(name) for name in TrainingArguments.model_fields if name in values}
        fields = taken.options.model_fields.keys() - taken.preset.keys()
        for name in values.keys() - fields:
            # A config may have been written for another method than the one that it is now used with.
            if name in options or not (name in taken.preset or "method" in options):
                raise UserError(f"The method {run_options.method} takes no {flag(name)}. Leave it out.")
        method = taken.options(**{name: values[name] for name in values.keys() & fields})
        _check(run_options)
        if run_options.method == "dpc" and training.get("patch_dropout"):
            raise UserError("The method dpc takes no --patch-dropout, as it trains none of the backbone. Leave it out.")
        chosen = method.model_dump(mode="json", exclude=set(taken.preset))
        return cls(run_options, TrainingArguments(**taken.training | training), chosen, entry)

    @property
    def is_solved(self) -> bool:
        """Whether the solver gives the run's answers."""
        return self.run.method in SOLVED_METHODS

    @property
    def method_name(self) -> str:
        """Without the path of a researcher's file."""
        return self.run.method.rpartition(":")[2]

    @property
    def method_code(self) -> bytes:
        """The content of a researcher's file. Other content makes it another run."""
        return (
            Path(self.run.method.rpartition(":")[0]).expanduser().read_bytes() if names_a_file(self.run.method) else b""
        )

    def training_options(self) -> list[str]:
        """The names of the settings that only training uses and that are not at their defaults."""
        training = self.training.model_dump(exclude_defaults=True, exclude={"seed", "precision", "device"})
        return [*training, *(name for name, value in self.method.items() if value != METHOD_FIELDS[name].default)]

    def as_dict(self) -> dict[str, Any]:
        """Every setting, as plain data."""
        run = self.run.model_dump(mode="json", exclude=_FOR_ONE_RUN)
        for name in _PATHS_OR_NAMES:
            if isinstance(run[name], str) and os.path.exists(path := Path(run[name]).expanduser()):  # noqa: PTH110
                run[name] = str(path.absolute())
        if names_a_file(run["method"]):
            run["method"] = str(Path(run["method"]).expanduser().absolute())
        return {"data": run["data"]} | run | self.training.model_dump(mode="json", exclude=_FOR_ONE_RUN) | self.method


def saved_options(folder: Path) -> RunOptions:
    """What the run that was saved in `folder` was asked for, apart from its training. No method's file is run."""
    values = _completed(read_config(folder / "run.yaml"), {})
    return RunOptions(**{name: values[name] for name in RunOptions.model_fields if name in values})


def _read(config: Configs, given: dict[str, Any]) -> dict[str, Any]:
    """A file may be a stranger's, so it cannot send, publish, overwrite or run anything that was not also `given`."""
    values: dict[str, Any] = {}
    for name in [config] if isinstance(config, str | Path) else config or []:
        values |= read_config(name)
        for option, effect in _NEED_A_FLAG.items():
            if option not in given and _acts(option, str(values.get(option, ""))):
                raise UserError(
                    f"{name} sets {option}, which {effect}. A file alone cannot do that: "
                    f"give {flag(option)} yourself, or remove the line."
                )
    return values


def _acts(option: str, value: str) -> bool:
    if option == "method":
        return names_a_file(value)
    if option in ("overwrite", "public"):
        return value.lower() not in ("", "false", "no", "off", "0")
    return bool(value) and (option, value) != ("report_to", "tensorboard")


def _completed(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Without the placeholders of a pushed run.yaml."""
    hidden = [name for name, value in values.items() if value == PRIVATE]
    for name in hidden:
        if name not in ("output", "logging_dir"):
            raise UserError(f"The config leaves out its {name}. Give {'DATA' if name == 'data' else flag(name)} again.")
    return values | {name: defaults.get(name) for name in hidden}


def _entry(method: str) -> Entry | None:
    if names_a_file(method):
        entry = from_file(method)
        for name in entry.options.model_fields.keys() & {*RunOptions.model_fields, *TrainingArguments.model_fields}:
            raise UserError(f"The method's option {name!r} has the name of one of sffda's. Rename it.")
        return entry
    if method not in METHOD_NAMES:
        raise UserError(f"Unknown method {method!r}. Choose from {', '.join(METHOD_NAMES)}.")
    return METHODS.get(method)


def _check(run_options: RunOptions) -> None:
    if run_options.data is None and (
        run_options.classes or run_options.makes_captions or any(run_options.data_options.values())
    ):
        raise UserError("There are classes or captions but no images. Give DATA, a folder or a list file.")
    if (run_options.method == "dpc") != bool(run_options.source_model) and not names_a_file(run_options.method):
        raise UserError("The method dpc and a source classifier go together. Give --method dpc --source-model ID.")
    if run_options.class_prior and run_options.method not in SOLVED_METHODS:
        raise UserError(f"The method {run_options.method} takes no class prior. Leave out --class-prior or --method.")
    if (run_options.labels or run_options.examples) and run_options.method not in SOLVED_METHODS:
        raise UserError(f"The method {run_options.method} learns from no labels. Leave out --method.")
