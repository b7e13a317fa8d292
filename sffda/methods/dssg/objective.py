"""Dual-stream semantic guidance: captions pull the towers to the domain, and class anchors teach a student."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sffda import distributed, losses
from sffda.classifiers import SffdaForImageClassification
from sffda.config.dssg import DSSGConfig
from sffda.fast.cuda import overlapped
from sffda.methods.base import Batch, Method
from sffda.methods.dssg.anchors import ANCHORS, Static

CODE_TEMPERATURE = 0.07  # The authors' code fixes the contrastive temperature; the paper has one τ throughout.


class DSSG(Method):
    """The objective of Eq. 10. The keywords are the fields of `DSSGConfig`.

    From "Dual-Stream Semantic Guidance with Prototype Anchor Calibration for Source-Fully-Free Adaptation of
    Vision-Language Models".
    """

    Config = DSSGConfig
    config: DSSGConfig
    model: SffdaForImageClassification
    is_replayable = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.needs_captions = self.config.caption_stream

    def attach(self, model: SffdaForImageClassification) -> None:
        super().attach(model)
        config = self.config
        model.reset_student(reads_captions=config.caption_stream)
        self.anchors = (ANCHORS[config.anchors] if config.anchor_stream else Static)(model, config)
        self.static = Static(model, config) if config.distillation_teacher == "static" else None

    def student_parameters(self) -> list[nn.Parameter]:
        head = self.model.student_head
        return [parameter for parameter in head.parameters() if parameter is not head.batch_norm.bias]

    def head_parameters(self) -> list[nn.Parameter]:
        return [*self.student_parameters(), *self.anchors.parameters()]

    def before_step(self, step: int, steps_per_epoch: int) -> None:
        self.anchors.before_step(self.model, step, steps_per_epoch)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        overlaps = batch.rows.is_cuda and self.model.text.static_shapes and distributed.count() == 1
        encode_images = partial(self.encode_images, batch)
        texts, images = overlapped(partial(self._encode_texts, batch), encode_images, overlaps)
        captions, anchors = texts
        images = batch.gather(images)
        captions = None if captions is None else batch.gather(captions)
        teacher = self.teacher(images, anchors)
        self.observed["pseudo_labels"] = teacher.argmax(dim=1)
        if self.config.track_drift:
            self._observe_drift(images)
        if captions is None:
            return self.student_losses(images, captions, teacher)
        temperature = CODE_TEMPERATURE if self.config.loss_form == "code" else self.model.temperature
        contrastive = self.config.contrastive_weight * losses.contrastive_loss(images, captions, temperature)
        return {"contrastive": contrastive, **self.student_losses(images, captions, teacher)}

    def teacher(self, images: Tensor, anchors: Tensor) -> Tensor:
        """The [B, K] logits of a teacher (Eq. 6 and 13)."""
        return images @ anchors.T / self.model.temperature

    def student_losses(self, images: Tensor, captions: Tensor | None, teacher: Tensor) -> dict[str, Tensor]:
        """Eq. 8 and 9, with their weights."""
        config = self.config
        form = self.config.loss_form
        student = self.model.student_head(images, captions)
        self_training = losses.self_training_loss(student, teacher, config.confidence_threshold, form)
        distiller = teacher if self.static is None else self.teacher(images, self.static.weight)
        return {
            "self_training": config.self_training_weight * self_training,
            "distillation": config.distillation_weight * losses.cmkd_loss(student, distiller, form=form),
        }

    def objective(self, terms: dict[str, Tensor], progress: float | Tensor) -> Tensor:
        ramp = losses.distillation_ramp(progress) if self.config.loss_form == "code" else 1.0
        return super().objective(terms | {"distillation": ramp * terms["distillation"]}, progress)

    @torch.no_grad()
    def finalize(self) -> Method:
        self.model.use_anchors(self.anchors.final(self.model))
        self.model.config.has_student = True
        return StudentAlone(self)

    def _encode_texts(self, batch: Batch) -> tuple[Tensor | None, Tensor]:
        """All of a step's work in the text tower: this process's captions, and the class anchors."""
        return None if batch.captions is None else self.model.encode_texts(batch.captions), self.anchors(self.model)

    @torch.no_grad()
    def _observe_drift(self, images: Tensor) -> None:
        fresh = self.anchors.encode(self.model)
        used = self.anchors(self.model)
        self.observed["staleness"] = losses.staleness(fresh, used)
        self.observed["teacher_kl"] = losses.divergence(self.teacher(images, fresh), self.teacher(images, used)).mean()


class StudentAlone(Method):
    """DSSG's objective once the towers have stopped. Its batches hold embeddings, so a step costs almost nothing."""

    is_replayable = True

    def __init__(self, dssg: DSSG) -> None:
        super().__init__()
        self.dssg = dssg
        self.model = dssg.model

    def head_parameters(self) -> list[nn.Parameter]:
        return self.dssg.student_parameters()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        assert isinstance(batch.images, Tensor) and isinstance(batch.captions, Tensor | None)
        return self.dssg.student_losses(batch.images, batch.captions, self.model.prototype_logits(batch.images))

    def objective(self, terms: dict[str, Tensor], progress: float | Tensor) -> Tensor:
        """The ramp stays where training left it."""
        return self.dssg.objective(terms, 1.0)
