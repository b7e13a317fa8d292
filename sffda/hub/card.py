"""Model cards. None holds a local path, a file name or a caption."""

import re
from collections.abc import Sequence
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData
from huggingface_hub.errors import HTTPError
from transformers.utils import cached_file
from yaml import YAMLError

from sffda.classifiers import SffdaConfig
from sffda.classifiers.publishing import PLACEHOLDER, without_locations
from sffda.config.data import IN_MEMORY
from sffda.config.options import flag
from sffda.evaluation.account import sentences

_BODY = """
# {title}

An image classifier of {count} classes, made from {base} with sffda (method `{method}`).
It was adapted to {images:,} images{dataset} {labels}.

## Use

```python
from transformers import pipeline

classify = pipeline("image-classification", model="path/to/this/model", trust_remote_code=True)
classify("photo.jpg")
```

With sffda installed, `sffda predict MODEL FOLDER` classifies a folder and runs none of this checkpoint's code.

## Results

{results}

## Classes

{classes}

## Limits

- It was fitted to one set of images. On another domain it may do worse than its backbone.
- {answers}
- It inherits the biases and licences of what it was made from.{licence}

## Repeat the run

```
{command}
```

Words in capitals stand for your copies of the inputs. The run used {versions}, on {device} in {precision}.
"""
_REJECTS = 'It answers "unknown" for images like those that it set aside. Other images of no class may get a class.'
_UNUSED_IN_A_REPEAT = ("output", "logging_dir")


def plain(text: str) -> str:
    """The user's text, with nothing left that Markdown or HTML would act on. Inside a word, _ + and - are inert."""
    return re.sub(r"[^\w ,'.+-]|(?<!\d)\.|\.(?!\d)|(?<![^\W_])[_+-]", lambda match: f"&#{ord(match[0])};", text)


def licence_of(model: str) -> dict[str, str]:
    """The licence fields of a model's own card. Without a card, or without the network, there are none."""
    try:
        data = ModelCard.load(cached_file(model, "README.md"), ignore_metadata_errors=True).data
    except OSError, ValueError, HTTPError, YAMLError:
        return {}
    names = "license", "license_name", "license_link"
    return {name: value for name in names if isinstance(value := data.get(name), str)}


def card_text(body: str, base_model: str | None, **metadata: Any) -> str:
    metadata.setdefault("library_name", "transformers")
    data = ModelCardData(base_model=base_model, **metadata)
    return f"---\n{data.to_yaml()}\n---\n{body}"


def named(base_model: str | None) -> str:
    return f"`{base_model}`" if base_model else "a local checkpoint"


def listed(class_names: Sequence[str]) -> str:
    return ", ".join(map(plain, class_names))


def model_card(config: SffdaConfig, run: dict[str, Any], metrics: dict[str, Any]) -> str:
    """The card of a run, from the content of its run.yaml and metrics.json."""
    options = run["asked"]
    decided = run["decided"]
    method = decided["method"]
    dataset = decided["dataset"]
    licence = licence_of(config.base_model or options["model"])
    learned = len(metrics["learned_from"])
    scored = {name: scores for name, scores in metrics["heads"].items() if scores}
    scored = dict(sorted(scored.items(), key=lambda head: head[0] != "image-only"))  # the one that users deploy
    title = f"{(config.base_model or config.vlm_config.model_type).rpartition('/')[2]}-{method}"
    where = "image-classification", dataset or "imagefolder", dataset or "Adaptation images"
    results = [EvalResult(*where, "accuracy", scores["accuracy"], metric_name=name) for name, scores in scored.items()]
    body = _BODY.format(
        title=plain(title),
        count=len(config.class_prompts),
        base=named(config.base_model) + (" and a source classifier" if options["source_model"] else ""),
        method=method,
        images=metrics["images"],
        dataset=f" of `{dataset}`" if dataset else "",
        labels=f"with the labels of {learned:,}" if learned else "without their labels",
        results=_results(scored, metrics),
        classes=listed(list(config.id2label.values())),
        answers=_REJECTS if config.rejects else "It answers with one of its classes, whatever the image shows.",
        licence=f" The backbone's licence is {plain(licence['license'])}." if "license" in licence else "",
        command=_command(options),
        versions=", ".join(f"{package} {number}" for package, number in decided["versions"].items()),
        device=decided["device"].upper(),
        precision=decided["precision"],
    )
    return card_text(
        body,
        config.base_model,
        datasets=[dataset] if dataset else None,
        pipeline_tag="image-classification",
        tags=["sffda", "domain-adaptation", method],
        model_name=title,
        eval_results=results or None,
        **licence,
    )


def _command(options: dict[str, Any]) -> str:
    """A pushed run.yaml holds no local path, so the command gives each one again."""
    hidden = [name for name, value in without_locations(options).items() if value in (PLACEHOLDER, IN_MEMORY)]
    words = ["DATA" if name == "data" else f"{flag(name)} {name.upper()}" for name in hidden]
    given = [word for name, word in zip(hidden, words, strict=True) if name not in _UNUSED_IN_A_REPEAT]
    return " ".join(["sffda adapt", *given, "--config run.yaml --output new-folder"])


def _results(heads: dict[str, dict[str, float]], metrics: dict[str, Any]) -> str:
    said = sentences(metrics, name_files=False, quote=lambda name: f'"{plain(name)}"')
    account = "\n".join(f"- {line}" for line in said)
    if not heads:
        return f"The images had no labels to score by, so accuracy was not measured.\n\n{account}"
    columns = "accuracy", "mean_class_accuracy", "calibration_error"
    rows = [["head", *(column.replace("_", " ") for column in columns)], ["---"] * (1 + len(columns))]
    rows += [[name, *(f"{scores[column]:.1f}" for column in columns)] for name, scores in heads.items()]
    intro = f"In percent, on the {metrics['labelled']:,} adaptation images that have a label, used for nothing else."
    return "\n".join(
        [intro, "", *(f"| {' | '.join(row)} |" for row in rows), "", "Without those labels, the run said:", "", account]
    )
