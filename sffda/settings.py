"""Everything that `adapt` can be asked, from keywords, flags or YAML. This module does not import torch."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

import yaml
from pydantic import AfterValidator, BeforeValidator, Field

from sffda.data.files import read_text
from sffda.errors import UserError, suggestion
from sffda.methods import METHODS
from sffda.options import Options
from sffda.training.arguments import TrainingArguments

DEFAULT_MODEL = "google/siglip-base-patch16-224"
DEMO_METHOD = "dssg-pac"
IN_MEMORY: Final = "<Dataset>"  # what run.yaml says for DATA that was no file
SOLVED_METHODS = ("auto", "graph-mixture")
METHOD_NAMES = (*SOLVED_METHODS, *METHODS, "zero-shot")

# Paths are made absolute, so that run.yaml replays from any folder.
LocalPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class RunOptions(Options):
    """What to adapt, on which images, and where to put it."""

    data: Literal["<Dataset>"] | LocalPath | None = Field(None, union_mode="left_to_right")
    """A folder of images, or a file that lists them. Without it, the built-in demo runs."""

    root: LocalPath | None = None
    """The folder that a list file's paths start from, if not the file's own."""

    classes: str | LocalPath | list[str] | dict[str, str | list[str]] | None = None
    """Class names, as a,b,c or a file. By default, the names of the subfolders."""

    template: Texts | None = Field(None, min_length=1)
    """The prompt, with {} for the class: "an image of a {}" by default. Repeat the flag to average several."""

    captions: LocalPath | None = None
    """A caption for each image: JSONL or CSV with file_name and caption, or a JSON object from path to caption."""

    model: Annotated[str, BeforeValidator(str)] = DEFAULT_MODEL
    """A CLIP or SigLIP checkpoint: a Hub id or a folder."""

    method: str = "auto"
    """auto chooses and combines. graph-mixture, dssg, dssg-pac and zero-shot each run alone."""

    class_prior: str | LocalPath | dict[str, float] | None = None
    """`uniform`, or a file of each class's share. By default nothing is assumed."""

    max_images: int | None = Field(None, ge=2)
    """Adapt on a seeded sample of this many images. All of them are still predicted."""

    output: LocalPath | None = None
    """The folder for the checkpoint and its results. The command's default is sffda-output."""

    overwrite: bool = False
    """Write into the output folder even if it is not empty."""


METHOD_FIELDS = {
    name: field
    for entry in METHODS.values()
    for name, field in entry.options.model_fields.items()
    if name not in entry.preset
}


@dataclass(frozen=True)
class Settings:
    """One flat set of names, sorted into its three groups."""

    run: RunOptions
    training: TrainingArguments
    method: dict[str, Any]

    @classmethod
    def gather(
        cls, options: dict[str, Any], config: str | Path | None = None, defaults: dict[str, Any] | None = None
    ) -> Self:
        """Options override the config file, which overrides the defaults."""
        saved = read_config(Path(config).expanduser()) if config else {}
        values = (defaults or {}) | {name: value for name, value in saved.items() if value is not None} | options
        groups = RunOptions.model_fields, TrainingArguments.model_fields, METHOD_FIELDS
        known = [name for group in groups for name in group]
        for name in values.keys() - known:
            raise UserError(f"Unknown option {name!r}. {suggestion(name, known, 'See sffda adapt --help.')}")
        run, training, method = ({name: values[name] for name in group if name in values} for group in groups)
        asked = RunOptions(**run)
        if asked.method not in METHOD_NAMES:
            raise UserError(f"Unknown method {asked.method!r}. Choose from {', '.join(METHOD_NAMES)}.")
        if asked.data is None and (asked.classes or asked.captions or asked.root):
            raise UserError("There are classes or captions but no images. Give DATA, a folder or a list file.")
        if asked.data is None and "method" not in run:
            asked = asked.model_copy(update={"method": DEMO_METHOD})
        if asked.class_prior and asked.method not in SOLVED_METHODS:
            raise UserError(f"The method {asked.method} takes no class prior. Leave out --class-prior or --method.")
        entry = METHODS.get(asked.method, METHODS["dssg-pac"])
        return cls(asked, TrainingArguments(**training), entry.options(**method).model_dump(exclude=set(entry.preset)))

    def training_options(self) -> list[str]:
        """The names of the settings that only training uses and that are not at their defaults."""
        training = self.training.model_dump(exclude_defaults=True, exclude={"seed", "precision"})
        return [*training, *(name for name, value in self.method.items() if value != METHOD_FIELDS[name].default)]

    def asked(self) -> dict[str, Any]:
        """Every setting, as plain data. Leave to overwrite is given for one run, so it is not among them."""
        run = self.run.model_dump(mode="json", exclude={"overwrite"})
        for name in ("classes", "class_prior", "model"):  # Each is a path only if it names something.
            if isinstance(run[name], str) and os.path.exists(path := Path(run[name]).expanduser()):  # noqa: PTH110
                run[name] = str(path.absolute())
        return run | self.training.model_dump() | self.method


def read_config(path: Path) -> dict[str, Any]:
    """A YAML file of options, or the `asked` part of a run.yaml."""
    try:
        # Every scalar is read as text, and its field converts it. YAML's guesses make the class `no` false and 007 7.
        values = yaml.load(read_text(path), _TextLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from None
    values = values.get("asked", values) if isinstance(values, dict) else values
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no options. Write one `name: value` on each line.")
    return {str(name).replace("-", "_"): value for name, value in values.items()}


class _TextLoader(yaml.BaseLoader):
    pass


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("^(?:~|null|)$"), ["~", "n", ""])
_TextLoader.add_constructor("tag:yaml.org,2002:null", lambda loader, node: None)
