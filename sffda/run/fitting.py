"""Which fits a run makes, and what it does about its checks. No function here changes the model that it is given."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import datasets
import torch
from torch import Tensor

from sffda.classifiers import SffdaForImageClassification as Model
from sffda.config.settings import Settings
from sffda.config.training import TrainingArguments
from sffda.distributed import run_on_main_process
from sffda.errors import CollapseError
from sffda.evaluation import checks
from sffda.evaluation.predictions import Predictions, baseline_heads, head_logits, predict_heads
from sffda.evaluation.verdict import Verdict
from sffda.features.extraction import embed_readable, with_captions
from sffda.features.table import Features
from sffda.methods.base import Method
from sffda.solvers.problem import Problem, Solution
from sffda.solvers.solve import solve
from sffda.training.history import History
from sffda.training.trainer import Trainer


@dataclass(frozen=True)
class Job:
    """What a fit starts from: the zero-shot `model`, and the images of `dataset` with their features in `problem`.

    Attributes:
        resume: The file in which training keeps its progress.
    """

    model: Model
    dataset: datasets.Dataset
    problem: Problem
    settings: Settings
    resume: Path | None = None

    def select(self, rows: Sequence[int]) -> Job:
        return replace(self, dataset=self.dataset.select(rows), problem=self.problem.select(rows))

    @property
    def solver_device(self) -> torch.device:
        """MPS lacks the decompositions that the solver needs."""
        return self.model.device if self.model.device.type == "cuda" else torch.device("cpu")

    def solve(self, problem: Problem) -> Solution:
        """On a GPU if there is one. The solution is on the host, and the same in every process."""
        return run_on_main_process(lambda: solve(problem.to(self.solver_device)).cpu())


@dataclass(frozen=True)
class Training:
    """What a trainer recorded, with which `args`, the `rows` that it trained on, and how many `parameters`."""

    args: TrainingArguments
    history: History
    rows: list[int]
    parameters: int


@dataclass(frozen=True)
class Fit:
    """An adapted model, and how it came about.

    Attributes:
        features: The images' features under that model.
        solution: The solver's. It is the run's answer if the fit `is_transductive`, and otherwise only judges it.
        collapsed: Whether training destroyed the image-only head, and the run goes on because it was told to.
        left_out: The heads that collapsed and are not saved.
        known_rows: The images that were not set aside as unknown. `solution`, `training` and `left_out` are of those.
        open_set_logits: The solver's answers for all images, with "unknown", if some were set aside.
    """

    method: str
    model: Model
    features: Features
    solution: Solution
    verdict: Verdict = "unchanged"
    is_transductive: bool = False
    reasons: list[str] = field(default_factory=list)
    training: Training | None = None
    collapsed: bool = False
    left_out: dict[str, Predictions] = field(default_factory=dict)
    known_rows: list[int] | None = None
    open_set_logits: Tensor | None = None

    def heads(self) -> dict[str, Predictions]:
        """What each head of the adapted model predicts. The last knows the most."""
        heads = predict_heads(self.model, self.features)
        if self.is_transductive:
            logits = self.solution.logits if self.open_set_logits is None else self.open_set_logits
            heads["transductive"] = Predictions.from_logits(logits, "transductive")
        return heads

    def known_labels(self) -> Tensor:
        """The best of the classes for each image that `solution` is about, by the head that knows the most."""
        if self.is_transductive:
            return self.solution.labels
        *_, logits = head_logits(self.model, self.features).values()
        return logits[self.known_rows or slice(None), : self.solution.probs.shape[1]].argmax(dim=1)


def copy_of(model: Model, share_backbone: bool = False) -> Model:
    shared = [model.tokenizer, model.image_processor, *([model.vlm] if share_backbone else [])]
    return copy.deepcopy(model, memo={id(part): part for part in shared})


def fit_zero_shot(job: Job, solution: Solution) -> Fit:
    return Fit("zero-shot", copy_of(job.model, share_backbone=True), job.problem.features, solution)


def fit_named_method(job: Job, build: Callable[[], Method], solution: Solution) -> Fit:
    """Train a copy of the model. `solution` only tells a collapse from a change for the better."""
    method = build()
    model = copy_of(job.model)

    def answers() -> dict[str, list[int]]:
        heads = predict_heads(model, embed(model, job.dataset, method.needs_captions))
        return {name: head.labels.tolist() for name, head in heads.items()}

    args = job.settings.training
    trainer = Trainer(model, method, args, train_dataset=job.dataset, resume=job.resume, answers=answers)
    trainer.train()
    features = embed(model, job.dataset, method.needs_captions)
    logits = head_logits(model, features)["image-only"]
    fault = _collapse(job, logits, solution)
    if fault and not (job.settings.run.keep_collapsed and logits.isfinite().all()):
        raise CollapseError(f"Training collapsed: {fault}. Lower --learning-rate or --epochs.")
    training = Training(trainer.args, trainer.history, trainer.rows, trainer.trained_parameters)
    fit = Fit(job.settings.method_name, model, features, solution, training=training)
    if fault:
        fit = replace(fit, collapsed=True, reasons=[f"Training collapsed: {fault}."])
    return _without_collapsed_student(job, fit)


def _without_collapsed_student(job: Job, fit: Fit) -> Fit:
    logits = head_logits(fit.model, fit.features).get("student")
    if logits is None or not (fault := _collapse(job, logits, fit.solution)):
        return fit
    fit.model.config.has_student = False
    reason = f"The student head was left out: {fault}. It may need more --head-epochs."
    left_out = {"student": Predictions.from_logits(logits.nan_to_num(), "student")}
    return replace(fit, reasons=[*fit.reasons, reason], left_out=left_out)


def embed(model: Model, dataset: datasets.Dataset, captions: bool) -> Features:
    return with_captions(embed_readable(model, dataset), model, dataset["caption"][:] if captions else [])


def _collapse(job: Job, logits: Tensor, solution: Solution) -> str | None:
    baselines = [head.labels for head in baseline_heads(job.model, job.problem.features).values()]
    return run_on_main_process(checks.collapse, logits, [*baselines, solution.labels])
