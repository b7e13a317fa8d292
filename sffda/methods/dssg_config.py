"""The options of DSSG."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from sffda.options import Options


class DSSGConfig(Options):
    """The loss weights default to the paper's for Office-31."""

    anchors: Literal["live", "pac"] = "live"
    """Encode the class prompts at every step, with gradient (DSSG), or now and then, without (DSSG-PAC)."""

    calibration_interval: PositiveFloat = 1.0
    """Epochs between PAC's calibrations (Δ_cal)."""

    contrastive_weight: NonNegativeFloat = 0.5
    """Weight of the image-caption loss (λ1)."""

    self_training_weight: NonNegativeFloat = 0.1
    """Weight of the student's loss on the teacher's confident labels (λ2)."""

    distillation_weight: NonNegativeFloat = 0.5
    """Weight of dynamic CMKD (λ3)."""

    confidence_threshold: float = Field(0.9, ge=0, le=1)
    """The teacher's confidence at which a label is used (γ)."""

    loss_form: Literal["code", "paper"] = "code"
    """The losses as the authors' earlier code computes them, or as the paper prints them."""
