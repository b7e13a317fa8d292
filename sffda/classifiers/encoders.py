"""A classifier's encoders, and the views of it that compute in another way."""

import copy
from typing import Any, ClassVar, Self

import torch

from sffda.config.training import TrainingArguments
from sffda.encoders.base import Encoder
from sffda.hardware import Hardware


class HasEncoders:
    """Each encoder is a cached property, which takes the classifier's `compute_dtype`.

    Attributes:
        ENCODERS: The names of those properties.
        documents: The card and the run.yaml that describe these weights, by file name. If it is None, they are
            those beside the checkpoint that was loaded.
    """

    ENCODERS: ClassVar[tuple[str, ...]]
    compute_dtype = torch.float32
    documents: dict[str, str] | None = None
    vision: Any
    to: Any

    @property
    def encoders(self) -> list[Encoder]:
        return [getattr(self, name) for name in self.ENCODERS]

    @property
    def image_encoders(self) -> dict[str, Encoder]:
        """By the name of the view that each gives."""
        return {"backbone": self.vision}

    @property
    def trained_encoders(self) -> list[Encoder]:
        return self.encoders

    def on_device(self, hardware: Hardware, training: TrainingArguments | None = None) -> Self:
        """Move the weights there, and return a view of them that computes in the hardware's precision.

        For `training`, the view's encoders also have their frozen prefixes. The model itself goes on in fp32.
        """
        view = copy.copy(self.to(hardware.device, torch.float32))
        view.compute_dtype = hardware.dtype
        view.forget_encoders()
        if training:
            vars(view).update({name: view._for_training(getattr(view, name), training) for name in self.ENCODERS})
        return view

    def forget_encoders(self) -> None:
        for name in self.ENCODERS:
            vars(self).pop(name, None)

    def _for_training(self, encoder: Encoder, args: TrainingArguments) -> Encoder:
        """An encoder that does not train is all prefix, but for its last block."""
        tail = 1 if encoder not in self.trained_encoders else args.tail_blocks if args.train == "tail" else None
        split = None if tail is None else max(len(encoder.blocks) - tail, 0)
        static_shapes = encoder.device.type == "cuda" if args.static_shapes is None else args.static_shapes
        return encoder.configured(split=split, checkpointing=args.activation_checkpointing, static_shapes=static_shapes)
