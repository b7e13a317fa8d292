"""What the default, and the methods that it is compared with, answer to a trial."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.trials import Trial
from sffda.evaluation import verdict
from sffda.run.default_method import with_good_captions
from sffda.solvers import solve
from sffda.solvers.calibration import AccuracyEstimate, estimate_accuracy
from sffda.solvers.embedding import Embedding
from sffda.solvers.linear_head import fit_linear_head
from sffda.solvers.problem import Solution


@dataclass(frozen=True)
class Answer:
    """The [N, K] probabilities behind the labels and scores of predictions.csv."""

    trial: Trial
    probs: Tensor

    @property
    def labels(self) -> Tensor:
        return self.probs.argmax(dim=1)

    @property
    def scores(self) -> Tensor:
        return self.probs.amax(dim=1)

    @property
    def accuracy(self) -> float:
        return self.trial.accuracy(self.labels)

    @property
    def gain(self) -> float:
        return self.trial.gain(self.labels)


@dataclass(frozen=True)
class Run(Answer):
    """The default's answer, and its account of itself. After "hurt", the answer is zero-shot's and not `solution`."""

    solution: Solution
    verdict: verdict.Verdict
    estimate: AccuracyEstimate


def zero_shot(trial: Trial) -> Answer:
    return Answer(trial, trial.zero_shot.softmax(dim=1))


def run_default(
    trial: Trial,
    config: solve.Config = solve.DEFAULTS,
    verdict_config: verdict.VerdictConfig = verdict.DEFAULTS,
    embedding: Embedding | None = None,
) -> Run:
    """As `fit_default` and `account_of` do, without labels or a class prior."""
    problem, _ = with_good_captions(trial.problem, trial.weight)
    solution = solve.solve(problem, config, embedding)
    said = verdict.judge(solution.labels, problem, solution, verdict_config)
    probs = zero_shot(trial).probs if said == "hurt" else solution.probs
    scores = solution.probs.gather(1, probs.argmax(dim=1, keepdim=True))[:, 0]
    estimate = estimate_accuracy(scores, len(solution.embedding.points), config.calibration)
    return Run(trial, probs, solution, said, estimate)


def saved_head(seen: Trial, solution: Solution, unseen: Trial) -> Answer:
    """What the linear head that a run on `seen` saves makes of other images."""
    weight, bias = fit_linear_head(seen.features.images, solution.logits, seen.weight)
    return Answer(unseen, (unseen.features.images @ weight.T + bias).softmax(dim=1))


def run_old_release(checkout: Path, trials: Sequence[Trial]) -> list[Answer]:
    """The solver of release 0.3.0. Its package has the same name, so it gets a process of its own."""
    with tempfile.TemporaryDirectory() as work:
        inputs = Path(work, "inputs.pt")
        outputs = Path(work, "outputs.pt")
        torch.save([(trial.features.images, trial.zero_shot) for trial in trials], inputs)
        command = [sys.executable, "-P", str(Path(__file__).with_name("old_release.py")), str(inputs), str(outputs)]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout.resolve())}, check=True)
        return [Answer(trial, probs) for trial, probs in zip(trials, torch.load(outputs), strict=True)]
