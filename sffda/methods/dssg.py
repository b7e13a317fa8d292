"""Dual-stream semantic guidance: captions pull the towers to the domain, and class anchors teach a student."""

from typing import Any

from torch import Tensor, nn

from sffda import losses
from sffda.methods.anchors import CalibratedAnchors, LiveAnchors
from sffda.methods.base import Batch, Method
from sffda.methods.dssg_config import DSSGConfig
from sffda.models import SffdaForImageClassification

CODE_TEMPERATURE = 0.07  # The authors' code fixes the contrastive temperature; the paper has one τ throughout.


class DSSG(Method):
    """The objective of Eq. 10. The keywords are the fields of `DSSGConfig`.

    From "Dual-Stream Semantic Guidance with Prototype Anchor Calibration for Source-Fully-Free Adaptation of
    Vision-Language Models".
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.config = DSSGConfig(**options)

    def attach(self, model: SffdaForImageClassification) -> None:
        super().attach(model)
        model.student_head.reset_parameters()
        calibrated = self.config.anchors == "pac"
        self.anchors = CalibratedAnchors(model, self.config.calibration_interval) if calibrated else LiveAnchors(model)

    def head_parameters(self) -> list[nn.Parameter]:
        head = self.model.student_head
        return [parameter for parameter in head.parameters() if parameter is not head.batch_norm.bias]

    def before_step(self, step: int, steps_per_epoch: int) -> None:
        self.anchors.before_step(self.model, step, steps_per_epoch)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        images, captions = self.model.encode_images(batch.images), self.model.encode_texts(batch.captions)
        temperature = CODE_TEMPERATURE if self.config.loss_form == "code" else self.model.temperature
        contrastive = self.config.contrastive_weight * losses.contrastive_loss(images, captions, temperature)
        teacher = self.teacher(images, batch.rows)
        return {"contrastive": contrastive, **self.student_losses(images, captions, teacher)}

    def teacher(self, images: Tensor, rows: Tensor) -> Tensor:
        """The [B, K] logits of the dynamic teacher (Eq. 6 and 13)."""
        return images @ self.anchors(self.model).T / self.model.temperature

    def final_teacher(self, images: Tensor, rows: Tensor) -> Tensor:
        """The teacher once the towers have stopped."""
        return self.model.image_head(images)

    def student_losses(self, images: Tensor, captions: Tensor, teacher: Tensor) -> dict[str, Tensor]:
        """Eq. 8 and 9, with their weights."""
        config, form = self.config, self.config.loss_form
        student = self.model.student_head(images, captions)
        self_training = losses.self_training_loss(student, teacher, config.confidence_threshold, form)
        return {
            "self_training": config.self_training_weight * self_training,
            "distillation": config.distillation_weight * losses.cmkd_loss(student, teacher, form=form),
        }

    def objective(self, terms: dict[str, Tensor], progress: float) -> Tensor:
        ramp = losses.distillation_ramp(progress) if self.config.loss_form == "code" else 1.0
        return super().objective(terms | {"distillation": ramp * terms["distillation"]}, progress)

    def finalize(self) -> Method:
        super().finalize()
        self.model.config.has_student = True
        return StudentAlone(self)


class StudentAlone(Method):
    """DSSG's objective once the towers have stopped. Its batches hold embeddings, so a step costs almost nothing."""

    def __init__(self, dssg: DSSG) -> None:
        super().__init__()
        self.dssg = dssg
        self.model = dssg.model

    def head_parameters(self) -> list[nn.Parameter]:
        return self.dssg.head_parameters()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        assert isinstance(batch.images, Tensor) and isinstance(batch.captions, Tensor)
        images, captions = (part.to(self.model.device, non_blocking=True) for part in (batch.images, batch.captions))
        return self.dssg.student_losses(images, captions, self.dssg.final_teacher(images, batch.rows))

    def objective(self, terms: dict[str, Tensor], progress: float) -> Tensor:
        return self.dssg.objective(terms, progress)
