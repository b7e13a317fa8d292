"""An export's account of itself: its summary and its card."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sffda.classifiers import SffdaForImageClassification
from sffda.hub.card import card_text, licence_of, listed, named, plain

_BODY = """
# An export of an sffda classifier

{origin} It runs without remote code.

{summary}

```python
{usage}
```

The classes are: {classes}.
"""
_HOW_CHECKED = {"int8": " that it was not fitted to", "small": ", by cross-validation"}


def summary(report: dict[str, Any], quote: Callable[[str], str] = repr) -> str:
    lacks = f"It leaves out {' and '.join(report['left_out']) or 'nothing'}."
    sentences = [_size_and_speed(report), lacks, _agreement(report)]
    if missing := report["missing_classes"]:
        sentences.append(f"It cannot answer {', '.join(map(quote, missing))}, of which it had no image to learn from.")
    return " ".join(sentences)


def export_card(
    model: SffdaForImageClassification,
    source: str | Path,
    encoder: str | Path | None,
    report: dict[str, Any],
    usage: str,
) -> str:
    """For the model that was loaded from `source`. With an `encoder`, the export has that one's weights and licence."""
    base = model.config.base_model
    origin = f"It was adapted from {named(base)}."
    if encoder:
        teacher = base
        base = None if Path(encoder).exists() else str(encoder)
        origin = f"It is a linear head on {named(base)}, which learned the labels of a run with {named(teacher)}."
    body = _BODY.format(
        origin=origin,
        summary=summary(report, quote=lambda name: f'"{plain(name)}"'),
        usage=usage,
        classes=listed(model.class_names),
    )
    library = "onnx" if report["format"] in ("onnx", "int8") else "transformers"
    return card_text(body, base, library_name=library, tags=["sffda"], **licence_of(str(encoder or source)))


def _size_and_speed(report: dict[str, Any]) -> str:
    ratios = " and ".join(f"{ratio:.2f}x in {precision}" for precision, ratio in report["speedup"].items())
    return (
        f"It takes {report['megabytes']:,.1f} MB. On the CPU that made it, it classified "
        f"{report['images_per_second']:,.1f} images a second. Its speed against the model's own encoder was {ratios}."
    )


def _agreement(report: dict[str, Any]) -> str:
    if not report["images"]:
        return "Its agreement with `sffda predict` was not measured, for want of DATA."
    checked = f"{report['images']:,} images{_HOW_CHECKED.get(report['format'], '')}"
    sentence = f"It agrees with `sffda predict` on {report['agreement']:.1f}% of {checked}."
    if report["format"] == "small" and report["own_images"]:
        return f"{sentence} The model was adapted on those, so expect a few points less on new images."
    return sentence
