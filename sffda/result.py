"""What a run returns, prints and saves."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sffda.data.files import format_csv
from sffda.hub.card import model_card
from sffda.models import SffdaForImageClassification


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

    def write(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        texts = {
            "README.md": str(model_card(self.model.config, self.run["decided"]["method"], self.metrics)),
            "metrics.json": json.dumps(self.metrics, indent=2, ensure_ascii=False) + "\n",
            "predictions.csv": format_csv(self.predictions),
            "run.yaml": yaml.safe_dump(self.run, sort_keys=False, allow_unicode=True),
        }
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8", newline="")

    def summary(self) -> str:
        metrics = self.metrics
        lines = [f"{metrics['changed']:,} of {metrics['images']:,} predictions differ from zero-shot."]
        if metrics["skipped"]:
            lines.append(f"{len(metrics['skipped']):,} unreadable files were skipped; metrics.json names them.")
        if metrics["labelled"]:
            lines += ["", f"{'head':<14}accuracy on {metrics['labelled']:,} labelled images"]
            lines += [f"{name:<14}{scores['accuracy']:5.1f}" for name, scores in metrics["heads"].items()]
        if self.output:
            lines += ["", f"Saved to {self.output}"]
        return "\n".join(lines)
