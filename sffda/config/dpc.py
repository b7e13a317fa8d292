"""The options of DPC."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationInfo, field_validator

from sffda.config.options import Options

# The batch, the optimiser and the weight decay are the paper's. It takes the prompts' rate and its decay from CoCoOp.
DPC_TRAINING = {
    "train": "full",
    "min_steps": 160,
    "head_epochs": 0,
    "batch_size": 16,
    "optimizer": "sgd",
    "learning_rate": 5e-5,
    "head_learning_rate": 2e-3,
    "rate_decay": "cosine",
    "weight_decay": 1e-4,
    "gradient_limit": 3.0,
    "augmentation": "none",
    "patch_dropout": 0.0,
}


class DPCConfig(Options):
    """The paper gives none of these values. φ is the middle of the range that it sweeps."""

    branches: Literal["both", "source", "vision-language"] = "both"
    """The branches of dpc that give pseudo-labels, learn and answer."""

    vision_language_weight: NonNegativeFloat = 1.0
    """Weight of the vision-language branch's cross-entropy (μ1)."""

    diversity_weight: NonNegativeFloat = 3.0
    """Weight of the pull toward classes of equal size (μ2). Give 1 for a long tail, and 0 if classes may be absent."""

    mask_share: float = Field(0.0, ge=0, lt=1)
    """The share of each image's patches that is masked (ξ). At 0 there are no masks; the paper's configs have 0.15."""

    masked_branches: Literal["both", "source", "vision-language"] = "both"
    """Those of the branches that learn on masked images. The other learns on whole ones."""

    trust_threshold: float = Field(0.8, ge=0, le=1)
    """For masks: the probability of the low-loss component above which a pseudo-label is trusted (φ)."""

    context_tokens: PositiveInt = 4
    """How many words at the start of the prompts are learned, by dssg-pl and dpc."""

    @field_validator("masked_branches")
    @classmethod
    def _among_the_branches(cls, masked: str, info: ValidationInfo) -> str:
        if {masked, info.data.get("branches")} == {"source", "vision-language"}:
            raise ValueError("--branches leaves that branch out")
        return masked

    @field_validator("masked_branches", "trust_threshold")
    @classmethod
    def _only_with_masks(cls, value: str | float, info: ValidationInfo) -> str | float:
        if value != cls.model_fields[str(info.field_name)].default and info.data.get("mask_share") == 0:
            raise ValueError("there are no masks without --mask-share")
        return value
