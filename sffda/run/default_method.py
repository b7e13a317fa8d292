"""The default: the solver labels the set, with the help of any good captions, and a linear head learns the labels."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from sffda.distributed import run_on_main_process
from sffda.evaluation import checks
from sffda.evaluation.verdict import judge
from sffda.features.extraction import with_captions
from sffda.features.table import Features
from sffda.run.fitting import Fit, Job, fit_zero_shot
from sffda.solvers.linear_head import fit_linear_head
from sffda.solvers.problem import Problem, Solution

CAPTION_WEIGHT = 0.35  # the captions' largest share of the solver's teacher


def fit_default(job: Job) -> Fit:
    problem, reasons = solver_problem(job)
    solution = job.solve(problem)
    reasons += _explanation(problem, solution)
    verdict = run_on_main_process(judge, solution.labels, job.problem, solution)
    fit = replace(fit_zero_shot(job, solution), verdict=verdict, reasons=reasons)
    if verdict == "hurt" and problem.labels is None and problem.class_prior is None:
        return replace(fit, reasons=[*reasons, "That looked worse than zero-shot, so zero-shot's answers are kept."])

    model = fit.model
    inputs = problem.features.images, solution.logits, model.prototypes / model.temperature
    weight, bias = run_on_main_process(_fit_head, inputs, job.solver_device)
    model.use_head(weight * model.temperature.cpu(), bias)
    return replace(fit, method="graph-mixture", is_transductive=True)


def _fit_head(inputs: tuple[Tensor, ...], device: torch.device) -> list[Tensor]:
    return [each.cpu() for each in fit_linear_head(*(each.to(device) for each in inputs))]


def solver_problem(job: Job, weight: Tensor | None = None) -> tuple[Problem, list[str]]:
    """The problem with the evidence of those captions that describe their images, and what was decided about them.

    `weight` gave the problem's zero-shot logits, if that was not the job's model.
    """
    problem = job.problem
    captions = job.dataset["caption"][:] if job.settings.run.method == "auto" else []
    features = with_captions(problem.features, job.model, captions)
    if features.captions is None:
        return problem, []
    rows = torch.tensor(features.captioned)
    fit = run_on_main_process(checks.caption_fit, features.images[rows], features.captions)
    good = checks.good_captions(fit)
    measure = f"their fit is {fit.mean():.2f}, where chance gives 0.5"
    if good.sum() < 2:
        return problem, [f"Left out the captions, which do not clearly describe their images: {measure}."]
    features = replace(features, captions=features.captions[good], captioned=rows[good].tolist())
    weight = (job.model.prototypes / job.model.temperature).cpu() if weight is None else weight
    teacher = _teacher_with_captions(problem.zero_shot, features, weight)
    return replace(problem, zero_shot=teacher), [f"Used {good.sum():,} of {len(rows):,} captions: {measure}."]


def _teacher_with_captions(zero_shot: Tensor, features: Features, weight: Tensor) -> Tensor:
    """The zero-shot logits, mixed with the captions' own as far as the two speak of the same thing."""
    assert features.captions is not None
    rows = list(features.captioned)
    teacher = zero_shot - zero_shot.mean(dim=1, keepdim=True)
    seen = teacher[rows]
    read = features.captions @ weight.T
    read = read - read.mean(dim=1, keepdim=True)
    correlation = F.cosine_similarity((seen - seen.mean(dim=0)).flatten(), (read - read.mean(dim=0)).flatten(), dim=0)
    teacher[rows] = seen.lerp(read * seen.std() / read.std(), CAPTION_WEIGHT * (2 * correlation).clamp(0, 1))
    return teacher


def _explanation(problem: Problem, solution: Solution) -> list[str]:
    views = "two encoders" if "second" in problem.features.views else "the backbone"
    prior = "learning the class sizes" if problem.class_prior is None else "with the class prior that you gave"
    reasons = [f"Used label propagation and a mixture model on the features of {views}, {prior}."]
    if solution.cross_validated:
        reasons.append(f"Learned from {len(solution.cross_validated):,} labels.")
    if repeats := len(solution.probs) - len(solution.embedding.points):
        reasons.append(f"Near-duplicates, which take the answer of the image that they repeat: {repeats:,}.")
    return reasons
