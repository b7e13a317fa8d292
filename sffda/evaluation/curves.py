"""What training recorded, scored against labels once it is over."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from sffda.evaluation.metrics import percent

type Labels = Sequence[int | None]


def of_training(observed: Sequence[Mapping[str, Any]], labels: Labels) -> dict[str, list[float]]:
    """Each number that the method noted, by step, and the accuracy of its pseudo-labels, by epoch."""
    series: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for batch in observed:
        for name, value in batch.items():
            if isinstance(value, float):
                series[name][batch["step"]].append(value)
        for row, guess in zip(batch["rows"], batch.get("pseudo_labels", ()), strict=False):
            if labels[row] is not None:
                series["pseudo_label_accuracy"][batch["epoch"]].append(100.0 * (guess == labels[row]))
    return {name: [float(f"{fmean(values):.5g}") for values in points.values()] for name, points in series.items()}


def of_epochs(answers: Mapping[int, Mapping[str, list[int]]], labels: Labels) -> dict[str, Any]:
    """Each head's accuracy after each evaluated epoch, and its best epoch: an oracle, since labels pick it."""
    if not answers or all(label is None for label in labels):
        return {}
    epochs = {
        epoch: {head: _accuracies(zip(guesses, labels, strict=True)) for head, guesses in heads.items()}
        for epoch, heads in answers.items()
    }
    last = epochs[max(epochs)]
    oracle = {
        head: {metric: max(scores[head][metric] for scores in epochs.values()) for metric in last[head]}
        for head in last
    }
    return {"epochs": [{"epoch": epoch, **scores} for epoch, scores in epochs.items()], "best_epoch_oracle": oracle}


def _accuracies(pairs: Iterable[tuple[int, int | None]]) -> dict[str, float]:
    from sffda.evaluation.accuracy import compute

    guesses, truth = zip(*((guess, label) for guess, label in pairs if label is not None), strict=True)
    shares = compute(guesses, truth)
    return {name: percent(shares[name]) for name in ("accuracy", "mean_class_accuracy")}
