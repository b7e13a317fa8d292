"""What a run returns, prints and saves."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sffda.analysis import proof
from sffda.analysis.verdict import SENTENCES
from sffda.data.files import format_csv
from sffda.hub.card import model_card
from sffda.hub.folder import OutputFolder
from sffda.models import SffdaForImageClassification

SHEET = "to-label.csv"


@dataclass(frozen=True)
class Result:
    """A finished adaptation.

    Attributes:
        model: The adapted classifier.
        predictions: The rows of predictions.csv.
        metrics: The content of metrics.json.
        run: The content of run.yaml: the settings that were `asked`, and what the run `decided`.
        output: Where it was saved, if anywhere.
    """

    model: SffdaForImageClassification
    predictions: list[dict[str, Any]]
    metrics: dict[str, Any]
    run: dict[str, Any]
    output: Path | None = None

    def write(self, folder: OutputFolder) -> None:
        disputed = [row["file_name"] for row in self.predictions if row["label"] != row["zero_shot"]]
        texts = {
            "README.md": str(model_card(self.model.config, self.run["decided"]["method"], self.metrics)),
            "metrics.json": json.dumps(self.metrics, indent=2, ensure_ascii=False) + "\n",
            "predictions.csv": format_csv(self.predictions),
            SHEET: format_csv(proof.sheet(disputed, self.run["asked"]["seed"]), ("file_name", "label")),
            "run.yaml": yaml.safe_dump(self.run, sort_keys=False, allow_unicode=True),
        }
        self.model.save_pretrained(folder.staging)
        for name, text in texts.items():
            (folder.staging / name).write_text(text, encoding="utf-8", newline="")
        _set_aside_labels(folder.path / SHEET)
        folder.publish()

    def summary(self) -> str:
        metrics = self.metrics
        lines = [
            *self.run["decided"]["reasons"],
            f"{metrics['changed']:,} of {metrics['images']:,} predictions differ from zero-shot.",
            SENTENCES[metrics["verdict"]],
        ]
        if self.output and metrics["changed"] and not metrics["labelled"]:
            lines.append(f"To be sure, fill in {SHEET} and give it to sffda evaluate --labels.")
        if metrics["skipped"]:
            lines.append(f"{len(metrics['skipped']):,} unreadable files were skipped; metrics.json names them.")
        if metrics["labelled"]:
            lines += ["", f"{'head':<14}accuracy on {metrics['labelled']:,} labelled images"]
            lines += [f"{name:<14}{scores['accuracy']:5.1f}" for name, scores in metrics["heads"].items()]
        if self.output:
            lines += ["", f"Saved to {self.output}"]
        return "\n".join(lines)


def _set_aside_labels(sheet: Path) -> None:
    """Keep an earlier sheet that someone has worked on, under another name."""
    if sheet.exists() and not all(line.endswith(b",") for line in sheet.read_bytes().splitlines()[1:]):
        names = (sheet.with_name(f"to-label-earlier-{number}.csv") for number in itertools.count(1))
        sheet.rename(next(name for name in names if not name.exists()))
