"""The model card of a run."""

import re
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from sffda import __version__
from sffda.models import SffdaConfig

_BODY = """
# {title}

An image classifier of {count} classes, made from {base} with sffda {version} (method `{method}`).
It was adapted to {images:,} images without their labels.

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
- It answers with one of its classes, whatever the image shows.
- It inherits its backbone's biases and licence.

## Repeat the run

```
sffda adapt --config run.yaml --output new-folder
```
"""


def plain(text: str) -> str:
    """The user's text, with nothing left that Markdown or HTML would act on. Inside a word, _ + and - are inert."""
    return re.sub(r"[^\w ,'+-]|(?<![^\W_])[_+-]", lambda match: f"&#{ord(match[0])};", text)


def model_card(config: SffdaConfig, method: str, metrics: dict[str, Any]) -> ModelCard:
    """A card that holds no local path, file name or caption."""
    scored = {name: scores for name, scores in metrics["heads"].items() if scores}
    title = f"{(config.base_model or config.vlm_config.model_type).rpartition('/')[2]}-{method}"
    results = [
        EvalResult(
            "image-classification", "imagefolder", "Adaptation images", "accuracy", scores["accuracy"], metric_name=name
        )
        for name, scores in scored.items()
    ]
    data = ModelCardData(
        base_model=config.base_model,
        library_name="transformers",
        pipeline_tag="image-classification",
        tags=["sffda", "domain-adaptation", method],
        model_name=title,
        eval_results=results or None,
    )
    body = _BODY.format(
        title=plain(title),
        count=config.num_labels,
        base=f"`{config.base_model}`" if config.base_model else "a local checkpoint",
        version=__version__,
        method=method,
        images=metrics["images"],
        results=_table(scored, metrics["labelled"])
        if scored
        else "The images had no labels, so accuracy was not measured.",
        classes=", ".join(plain(name) for name in config.id2label.values()),
    )
    return ModelCard(f"---\n{data.to_yaml()}\n---\n{body}")


def _table(heads: dict[str, dict[str, float]], labelled: int) -> str:
    columns = "accuracy", "mean_class_accuracy", "calibration_error"
    rows = [["head", *(column.replace("_", " ") for column in columns)], ["---"] * (1 + len(columns))]
    rows += [[name, *(f"{scores[column]:.1f}" for column in columns)] for name, scores in heads.items()]
    intro = f"In percent, on the {labelled:,} adaptation images that have a label. Only this table used the labels."
    return "\n".join([intro, "", *(f"| {' | '.join(row)} |" for row in rows)])
