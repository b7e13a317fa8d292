"""The default: the solver labels the set, with the help of any good captions, and a linear head learns the labels."""

from dataclasses import replace

import torch
from torch import Tensor

from sffda.distributed import run_on_main_process
from sffda.evaluation import checks
from sffda.evaluation.verdict import judge
from sffda.features.extraction import with_captions
from sffda.run.fitting import Fit, Job, fit_zero_shot
from sffda.run.task import reads_captions
from sffda.solvers.captions import caption_logits
from sffda.solvers.linear_head import fit_linear_head
from sffda.solvers.problem import Problem, Solution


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
    captions = job.dataset["caption"][:] if reads_captions(job.settings) else []
    problem = replace(job.problem, features=with_captions(job.problem.features, job.model, captions))
    return with_good_captions(problem, job.model.prototypes.cpu() if weight is None else weight)


def with_good_captions(problem: Problem, anchors: Tensor) -> tuple[Problem, list[str]]:
    """From the caption embeddings among its features, and the [K, d] class `anchors`."""
    features = problem.features
    if features.captions is None:
        return problem, []
    rows = torch.tensor(features.captioned)
    fit = run_on_main_process(checks.caption_fit, features.images[rows], features.captions)
    good = checks.good_captions(fit)
    measure = f"their fit is {fit.mean():.2f}, where chance gives 0.5"
    if good.sum() < 2:
        return problem, [f"Left out the captions, which do not clearly describe their images: {measure}."]
    logits = torch.full_like(problem.zero_shot, torch.nan)
    logits[rows[good]] = caption_logits(features.captions[good], anchors)
    return replace(problem, captions=logits), [f"Kept {good.sum():,} of {len(rows):,} captions: {measure}."]


def _explanation(problem: Problem, solution: Solution) -> list[str]:
    views = "two encoders" if "second" in problem.features.views else "the backbone"
    prior = "learning the class sizes" if problem.class_prior is None else "with the class prior that you gave"
    reasons = [f"Used label propagation and a mixture model on the features of {views}, {prior}."]
    if problem.captions is not None and not solution.used_captions:
        reasons.append("Did not use the captions, which tell the classes apart far less well than zero-shot does.")
    if solution.cross_validated:
        reasons.append(f"Learned from {len(solution.cross_validated):,} labels.")
    if repeats := len(solution.probs) - len(solution.embedding.points):
        reasons.append(f"Near-duplicates, which take the answer of the image that they repeat: {repeats:,}.")
    return reasons
