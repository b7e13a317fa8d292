"""From a run's images to the job that is fitted."""

import logging
from collections.abc import Sequence

import torch

from sffda import distributed
from sffda.classifiers import SffdaForImageClassification
from sffda.config.settings import DEFAULT_SECOND_MODEL, Settings
from sffda.data.target import Target
from sffda.encoders.base import Encoder
from sffda.errors import UserError, first_line
from sffda.features.extraction import Extraction, extract, require_readable
from sffda.hardware import Hardware
from sffda.hub.loading import load_vision_only
from sffda.run.fitting import Job
from sffda.run.task import Task
from sffda.solvers.problem import UNLABELLED, Problem

log = logging.getLogger(__name__)


def second_encoder(settings: Settings, hardware: Hardware) -> Encoder | None:
    """The solver's second view. A run goes on without the default one where that cannot be had, as offline."""
    name = settings.run.second_model
    if not settings.is_solved or name == "none":
        return None
    try:
        encoder = load_vision_only(name or DEFAULT_SECOND_MODEL, hardware)
    except UserError as error:
        if name:
            raise
        log.warning(
            "Going on without %s, and so less accurately: %s.",
            DEFAULT_SECOND_MODEL,
            first_line(error.__cause__ or error),
        )
        encoder = None
    return encoder if all(distributed.gathered(encoder is not None)) else None


@torch.no_grad()
def prepare_job(
    model: SffdaForImageClassification,
    second: Encoder | None,
    target: Target,
    rows: Sequence[int],
    task: Task,
    settings: Settings,
) -> tuple[Job, Extraction]:
    """For those of the target's `rows` that can be read."""
    extraction = extract(model, target, rows, second)
    require_readable(extraction.rows, extraction.skipped)
    zero_shot = model.image_head(extraction.features.images.to(model.device)).cpu()
    labels = torch.tensor([task.labels.get(row, UNLABELLED) for row in extraction.rows]) if task.labels else None
    problem = Problem(extraction.features, zero_shot, task.class_prior, labels)
    return Job(model, target.dataset.select(extraction.rows), problem, settings), extraction
