"""Accuracy as an `evaluate` metric that needs no download."""

from tempfile import TemporaryDirectory
from typing import Any

import datasets
import evaluate
import numpy as np


class Accuracy(evaluate.Metric):
    """Shares from 0 to 1. The per-class figures are by class index, for the classes that `references` holds."""

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features(predictions=datasets.Value("int32"), references=datasets.Value("int32"))
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)

    def _compute(self, predictions: list[int], references: list[int]) -> dict[str, Any]:
        answers = np.array(predictions)
        truth = np.array(references)
        sizes = np.bincount(truth)
        right = np.bincount(truth, weights=answers == truth)
        given = np.bincount(answers, minlength=len(sizes)).tolist()
        present = sizes.nonzero()[0].tolist()
        recalls = {index: right[index] / sizes[index] for index in present}
        return {
            "accuracy": right.sum() / len(truth),
            "mean_class_accuracy": np.mean(list(recalls.values())),
            "class_accuracy": recalls,
            "class_precision": {index: right[index] / max(given[index], 1) for index in present},
            "class_f1": {index: 2 * right[index] / (given[index] + sizes[index]) for index in present},
        }


def compute(predictions: Any, references: Any) -> dict[str, Any]:
    with TemporaryDirectory() as unused:  # `evaluate` makes a folder even for a metric that it keeps in memory.
        return Accuracy(keep_in_memory=True, cache_dir=unused).compute(predictions=predictions, references=references)
