"""The settings of the training loop."""

from math import ceil
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from sffda.config.options import LocalPath, Options
from sffda.config.schedules import BACKBONE_OPTIMIZERS, GRADIENT_LIMITS, MAX_EPOCHS_BY_STEPS, SCHEDULES, SHORT_SCHEDULES

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Augmentation = Literal["none", "flip", "crop", "resized-crop"]


class TrainingArguments(Options):
    """How a Trainer runs. A field left at None takes the value that suits `train`."""

    train: Literal["tail", "lora", "full"] = "tail"
    """What is trained: the last blocks of both towers, low-rank adapters in every block, or all as in the paper."""

    tail_blocks: PositiveInt = 2
    """How many blocks of each tower are in the tail."""

    lora_rank: PositiveInt = 8
    """The rank of LoRA's adapters."""

    epochs: PositiveInt | None = None
    """Passes over the images. By default 6 for 500 and 2 for 30,000, for full 12 and 1, fewer below 31 classes."""

    min_steps: PositiveInt | None = None
    """Without --epochs, take as many epochs as reach this many steps, up to ten."""

    max_steps: PositiveInt | None = None
    """End after this many steps, if that comes before the last epoch."""

    head_epochs: NonNegativeInt | None = None
    """Further passes that train the student head alone, on the final embeddings and at a lower rate."""

    batch_size: int = Field(32, ge=2)
    """Images in a batch, over all processes."""

    gradient_accumulation_steps: PositiveInt = 1
    """Batches in a step. Each has its own contrastive negatives and statistics."""

    activation_checkpointing: bool = False
    """Compute each block again in the backward pass: the same result in less memory and more time."""

    optimizer: Literal["adamw", "sgd"] | None = None
    """The towers' optimiser: by default AdamW, but SGD for all of a CLIP. Heads always use Nesterov SGD."""

    learning_rate: PositiveFloat | None = None
    """The towers' starting rate. By default it follows the set: up to 1e-4 for tail, 5e-4 for lora, 7e-5 for full."""

    head_learning_rate: PositiveFloat | None = None
    """The heads' starting rate. By default 3e-2, and less in a long run of full, unless it has many classes."""

    rate_decay: Literal["inverse", "cosine"] | None = None
    """How the rates fall: by (1 + 0.0003 step)^-0.75 as in DSSG, or to zero along half a cosine."""

    weight_decay: NonNegativeFloat = 5e-4
    """Weight decay of all trained weights."""

    gradient_limit: NonNegativeFloat | None = None
    """Clip each tower tensor's gradient to this many times its own norm, taken as at least 1. At 0, do not clip."""

    augmentation: Augmentation | None = None
    """The random view of an image in training. With one, the frozen blocks run again at every step."""

    patch_dropout: float | None = Field(None, ge=0, lt=1)
    """The share of an image's patches that a CLIP or SigLIP ViT's trained blocks do not see. At least 49 stay."""

    precision: Precision = "auto"
    """The precision of matrix products. `auto` takes 16 bits where the hardware has instructions for them."""

    device: str | None = None
    """Such as cpu, cuda, cuda:1 or mps. By default, a GPU if there is one."""

    static_shapes: bool | None = None
    """Give every step the same shapes, so that CUDA can replay it as one graph. By default, only on CUDA."""

    compile: bool | None = None
    """Run the towers' blocks through torch.compile. By default, only in a long run on CUDA."""

    deterministic: bool = False
    """Train with torch's deterministic algorithms, so that equal runs on CUDA give equal weights. A CPU's always do."""

    evaluate_every: PositiveInt | None = None
    """Record each head's answers once in this many epochs. Labels score them only after the run."""

    report_to: str | None = None
    """Accelerate's trackers that get the losses, such as tensorboard or wandb, separated by commas."""

    logging_dir: LocalPath | None = None
    """The trackers' folder, by default runs."""

    seed: int = Field(2020, ge=0, lt=2**32)
    """The seed of every random choice."""

    def steps_per_epoch(self, images: int) -> int:
        return max(1, images // (self.batch_size * self.gradient_accumulation_steps))

    def resolved(self, images: int, classes: int, model_type: str) -> Self:
        """These arguments, with the schedule filled in for the training images, the classes and the backbone."""
        schedule = SCHEDULES[self.train]
        optimizer = self.optimizer or BACKBONE_OPTIMIZERS.get(model_type, schedule["optimizer"])
        defaults = schedule | {"optimizer": optimizer, "gradient_limit": GRADIENT_LIMITS[optimizer]}
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        args = self.model_copy(update=unset)
        steps_per_epoch = args.steps_per_epoch(images)
        by_steps = args.min_steps and min(ceil(args.min_steps / steps_per_epoch), MAX_EPOCHS_BY_STEPS)
        short = SHORT_SCHEDULES[args.train]
        epochs = args.epochs or by_steps or short.epochs(images, classes)
        steps = epochs * steps_per_epoch
        rate = args.learning_rate or short.rate(images, classes, steps, optimizer)
        head_rate = args.head_learning_rate or short.head_rate(classes, steps)
        return args.model_copy(update={"epochs": epochs, "learning_rate": rate, "head_learning_rate": head_rate})
