"""From a run's settings to its fit, on all images or on those that are of a known class."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sffda.distributed import run_on_main_process
from sffda.errors import UserError
from sffda.evaluation.predictions import head_logits
from sffda.evaluation.verdict import judge
from sffda.run.default_method import fit_default, solver_problem
from sffda.run.fitting import Fit, Job, embed, fit_named_method, fit_zero_shot
from sffda.solvers.open_set import find_unknown, fit_rejection
from sffda.solvers.problem import UNLABELLED, Problem
from sffda.solvers.solve import solve


def fit_run(job: Job, open_set: bool) -> Fit:
    return _fit_open_set(job) if open_set else _fit_closed_set(job)


def _fit_closed_set(job: Job) -> Fit:
    settings = job.settings
    if settings.is_solved:
        return fit_default(job)
    problem, _ = solver_problem(job)
    solution = job.solve(problem)  # It judges the result, and takes no part in it.
    if not settings.entry:
        return fit_zero_shot(job, solution)
    fit = fit_named_method(job, partial(settings.entry.build, **settings.method), solution)
    return replace(fit, verdict=run_on_main_process(judge, fit.known_labels(), job.problem, solution))


def _fit_open_set(job: Job) -> Fit:
    problem = job.problem
    options = job.settings.run
    unknown, reasons = run_on_main_process(_find_unknown, problem, options.open_set, options.expect_unknown)
    known = unknown.logical_not().nonzero().flatten().tolist()
    fit = _fit_closed_set(job.select(known))

    model = fit.model
    features = embed(model, job.dataset, model.reads_captions) if fit.training else problem.features
    images = features.images.to(model.device)
    logits = head_logits(model, features)["image-only"]
    logits[known] = fit.solution.logits
    margins = model.prototype_logits(images).cpu()
    model.use_rejection(*run_on_main_process(fit_rejection, features.images, margins, unknown))
    logits = model.with_unknown(logits.to(model.device), images).cpu()
    if problem.labels is not None:  # The labels found these, and know more than a head on one view can.
        best = logits[:, :-1].amax(dim=1)
        logits[:, -1] = best + torch.where(unknown, 1, -1) * (logits[:, -1] - best).abs()
    answers = logits if fit.is_transductive else None
    return replace(fit, features=features, open_set_logits=answers, reasons=reasons + fit.reasons, known_rows=known)


def _find_unknown(problem: Problem, searches: bool, expected: bool) -> tuple[Tensor, list[str]]:
    """Which images are of no class, and how they were found."""
    unknown = find_unknown(problem, expected)
    classes = problem.zero_shot.shape[1]
    labels = torch.full_like(unknown, UNLABELLED, dtype=torch.long) if problem.labels is None else problem.labels
    unknown &= (labels == UNLABELLED) & searches
    if (labels == classes).any():
        unknown |= solve(problem).labels == classes
        reasons = [f"{unknown.sum():,} images were set aside as unknown, being like those labelled as of no class."]
    elif expected:
        reasons = [f"You expect unknown images, so the {unknown.sum():,} that fit the classes least were set aside."]
    else:
        reasons = [
            f"{unknown.sum():,} images were set aside as unknown, because they clearly fit no class.",
            "If you know of many more, add --expect-unknown, or label a few as other.",
        ]
    if unknown.all():
        raise UserError("Every image seems to be of no class. Label some images of the classes too.")
    return unknown, reasons
