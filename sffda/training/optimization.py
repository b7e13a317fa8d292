"""Updating the weights, and saving all that a continued run needs."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from math import cos, pi
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor, nn

from sffda import distributed
from sffda.config.training import TrainingArguments
from sffda.fast.cuda import is_capturing
from sffda.files import replacing
from sffda.methods.base import Method
from sffda.training.history import History

log = logging.getLogger(__name__)


class Optimization:
    """The optimisers of a method's heads and of `towers`. All other weights are frozen. `pace` scales the rates."""

    def __init__(self, method: Method, towers: list[nn.Parameter], args: TrainingArguments, pace: float = 1) -> None:
        self.method = method
        heads = method.head_parameters()
        towers = [weight for weight in towers if not any(weight is head for head in heads)]
        method.requires_grad_(False)
        self.towers = towers
        self.gradient_limit = args.gradient_limit
        self.rate_decay = args.rate_decay
        self.weights = [weight.requires_grad_() for weight in (*towers, *heads)]
        vision = method.model.vision
        sgd = partial(torch.optim.SGD, momentum=0.9, nesterov=True)
        pretrained: Callable[..., torch.optim.Optimizer] = sgd if args.optimizer == "sgd" else torch.optim.AdamW
        groups = (pretrained, towers, args.learning_rate), (sgd, heads, args.head_learning_rate)
        self.optimizers = [
            optimizer(weights, lr=pace * rate, weight_decay=args.weight_decay, fused=True)
            for optimizer, weights, rate in groups
            if weights and rate
        ]
        self.rates = [torch.zeros((), device=vision.device) for _ in self.optimizers] if vision.static_shapes else None
        self.scaler = torch.amp.GradScaler(vision.device.type, enabled=vision.dtype == torch.float16)
        self.stateful: list[Any] = [*self.optimizers, self.scaler]

    def set_rates(self, step: int, steps: int) -> None:
        """A step of static shape has them in tensors, since a graph would keep the first number that it saw."""
        decay = (1 + cos(pi * step / steps)) / 2 if self.rate_decay == "cosine" else (1 + 3e-4 * step) ** -0.75
        for index, optimizer in enumerate(self.optimizers):
            rate = optimizer.defaults["lr"] * decay
            optimizer.param_groups[0]["lr"] = self.rates[index].fill_(rate) if self.rates else rate

    def update(self) -> None:
        if self.towers and self.gradient_limit:
            self.scaler.unscale_(self.optimizers[0])
            _clip(self.towers, self.gradient_limit)
        for optimizer in self.optimizers:
            # AdamW must be told that it is being captured, and warns if it is told so in vain.
            optimizer.param_groups[0]["capturable"] = is_capturing(self.weights[0].device)
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()

    def moments(self) -> list[Tensor]:
        """The optimisers' own tensors, which their first update makes."""
        states = (state for optimizer in self.optimizers for state in optimizer.state.values())
        return [value for state in states for value in state.values()]

    def save(self, path: Path, history: History) -> None:
        frozen = {name for name, weight in self.method.named_parameters() if not weight.requires_grad}
        state = {
            "method": {name: value for name, value in self.method.state_dict().items() if name not in frozen},
            "optimizers": [part.state_dict() for part in self.stateful],
            "history": asdict(history),
        }
        with replacing(path) as partial_file, partial_file.open("wb") as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # A full disk's own error lies behind torch's "unexpected pos".
                raise error.__context__ or error from None

    def restore(self, path: Path) -> History:
        """Go back to the last `save`, if there was one."""
        state = distributed.run_on_main_process(_saved_state, path)
        if not state:
            return History()
        self.method.load_state_dict(state["method"], strict=False)
        for part, saved in zip(self.stateful, state["optimizers"], strict=True):
            part.load_state_dict(saved)
        return History(**state["history"])


@torch.no_grad()
def _clip(weights: list[nn.Parameter], limit: float) -> None:
    """Tensor by tensor: one fragile layer, as DINOv2's first is, must not slow the others."""
    reached: list[Tensor] = [weight for weight in weights if weight.grad is not None]
    gradients: list[Any] = [weight.grad for weight in reached]
    if reached:
        sizes, lengths = (torch.stack(torch._foreach_norm(tensors)) for tensors in (reached, gradients))
        torch._foreach_mul_(gradients, (limit * sizes.clamp(min=1) / lengths).clamp(max=1).unbind())


def _saved_state(path: Path) -> dict[str, Any] | None:
    try:
        return torch.load(path, "cpu", weights_only=True) if path.exists() else None
    except UnpicklingError, RuntimeError, EOFError:
        log.warning("Starting afresh: the saved state of training cannot be read.")
        return None
