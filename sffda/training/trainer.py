"""The one training loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import datasets
import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import Tensor, nn

from sffda.errors import CollapseError, UserError, examples
from sffda.methods.base import Batch, Method
from sffda.models import SffdaForImageClassification
from sffda.models.towers import Stem
from sffda.training.arguments import TrainingArguments
from sffda.training.freezing import split_towers, tower_parameters
from sffda.training.hardware import compiled, placed
from sffda.training.progress import progress_bar
from sffda.training.streams import ImageStream, TextStream, prefetched

Inputs = Callable[[int, list[int]], tuple[Tensor | Stem, Tensor | Stem]]  # from epoch and rows to images and captions


@dataclass(frozen=True)
class Schedule:
    """Which images each step sees. An epoch is shuffled from the seed, and its last partial batch is dropped."""

    images: int
    epochs: int
    args: TrainingArguments
    max_steps: int | None = None

    @property
    def batch_size(self) -> int:
        return min(self.args.batch_size, self.images)

    @property
    def steps_per_epoch(self) -> int:
        return self.images // self.batch_size

    @property
    def steps(self) -> int:
        planned = self.epochs * self.steps_per_epoch
        return min(planned, self.max_steps or planned)

    def batches(self, epoch: int) -> list[list[int]]:
        order = np.random.default_rng([self.args.seed, epoch]).permutation(self.images)
        count = max(min(self.steps_per_epoch, self.steps - epoch * self.steps_per_epoch), 0)
        return order[: count * self.batch_size].reshape(count, self.batch_size).tolist()


class Trainer:
    """Minimises a method's losses over the captioned rows of a dataset with `image` and `caption` columns.

    No other column is read. The model is trained in place and keeps the last step's weights.
    """

    def __init__(
        self,
        model: SffdaForImageClassification,
        method: Method,
        args: TrainingArguments | None = None,
        *,
        train_dataset: datasets.Dataset,
    ) -> None:
        self.model, self.method = model, method
        self.args = (args or TrainingArguments()).resolved()
        captions = train_dataset["caption"][:] if "caption" in train_dataset.column_names else []
        self.rows = [row for row, caption in enumerate(captions) if caption and caption.strip()]
        if len(self.rows) < 2:
            raise UserError(f"Training needs two or more images with a caption and has {len(self.rows)}. Add captions.")

        self.accelerator = Accelerator(mixed_precision="no")  # The towers cast for themselves; losses stay in fp32.
        with self.prepared():
            self.images = ImageStream(model, train_dataset.select(self.rows))
            self.captions = TextStream(model, [captions[row] for row in self.rows])
            set_seed(self.args.seed)
            method.attach(model)
        method.to(self.accelerator.device)

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """The towers' split and precision for training. Outside this, the model computes as a reloaded one does."""
        with placed(self.model, self.args.precision):
            split_towers(self.model, self.args)
            yield

    def train(self) -> list[dict[str, float]]:
        """Train, and return each step's losses."""
        args, vision = self.args, self.model.vision
        assert args.epochs
        schedule = Schedule(len(self.rows), args.epochs, args, args.max_steps)
        with self.prepared(), compiled(vision, args.compile, schedule.steps * len(vision.blocks[vision.split :])):
            history = self.fit(self.method, tower_parameters(self.model), self._tower_inputs, schedule, "Training")
        self.finish()
        return history

    def finish(self) -> None:
        """Finalise the method, and let it train its heads on the towers as they are. `train` ends with this."""
        with self.prepared():
            heads = self.method.finalize()
            if heads and self.args.head_epochs:
                images, captions = self.images.embeddings(), self.captions.embeddings()
                schedule = Schedule(len(self.rows), self.args.head_epochs, self.args)
                self.fit(heads, [], lambda _, rows: (images[rows], captions[rows]), schedule, "Training the head")

    def fit(
        self, method: Method, towers: list[nn.Parameter], inputs: Inputs, schedule: Schedule, title: str
    ) -> list[dict[str, float]]:
        """Run one schedule on the method's heads and on `towers`."""
        device, heads = self.accelerator.device, method.head_parameters()
        method.requires_grad_(False).train()
        for parameter in (*towers, *heads):
            parameter.requires_grad_(True)
        optimizers = self._optimizers(towers, heads)
        decays = [
            torch.optim.lr_scheduler.LambdaLR(each, lambda step: (1 + 3e-4 * step) ** -0.75) for each in optimizers
        ]
        scaler = torch.amp.GradScaler(device.type, enabled=self.model.vision.dtype == torch.float16)
        prepared = self.accelerator.prepare_model(method)

        history: list[dict[str, float]] = []
        with progress_bar(title, schedule.steps, "step") as bar:
            for epoch in range(schedule.epochs):
                if not (batches := schedule.batches(epoch)):
                    break
                recorded, loaded = [], prefetched(partial(inputs, epoch), batches, device)
                for step, (rows, (images, captions)) in enumerate(zip(batches, loaded, strict=True), len(history)):
                    method.before_step(step, schedule.steps_per_epoch)
                    losses = prepared(Batch(images, captions, torch.tensor(rows).to(device, non_blocking=True)))
                    self.accelerator.backward(scaler.scale(method.objective(losses, step / schedule.steps)))
                    for optimizer, decay in zip(optimizers, decays, strict=True):
                        scaler.step(optimizer)
                        optimizer.zero_grad()
                        decay.step()
                    scaler.update()
                    recorded.append(torch.stack(list(losses.values())).detach())
                    bar.update()
                values = self._checked(torch.stack(recorded))  # once an epoch, because reading stalls a GPU
                history += [dict(zip(losses, step, strict=True)) for step in values]
                bar.set_postfix(loss=f"{sum(map(sum, values)) / len(values):.3f}", refresh=False)
        method.requires_grad_(True).eval()
        return history

    def _tower_inputs(self, epoch: int, rows: list[int]) -> tuple[Tensor | Stem, Tensor | Stem]:
        view = self.args.augmentation
        assert view
        images = (
            self.images.batch(rows) if view == "none" else self.images.load(rows, view, f"{self.args.seed} {epoch}")
        )
        if self.images.unreadable:
            broken = [self.rows[row] for row in rows if self.images.keys[row] in self.images.unreadable]
            raise UserError(f"The images in rows {examples(broken)} of the dataset cannot be read. Remove them.")
        return images, self.captions.batch(rows)

    def _optimizers(self, towers: list[nn.Parameter], heads: list[nn.Parameter]) -> list[torch.optim.Optimizer]:
        args = self.args
        sgd = partial(torch.optim.SGD, momentum=0.9, nesterov=True)
        pretrained: Callable[..., torch.optim.Optimizer] = sgd if args.optimizer == "sgd" else torch.optim.AdamW
        groups = (pretrained, towers, args.learning_rate), (sgd, heads, args.head_learning_rate)
        return [
            optimizer(parameters, lr=rate, weight_decay=args.weight_decay, fused=True)
            for optimizer, parameters, rate in groups
            if parameters and rate
        ]

    @staticmethod
    def _checked(losses: Tensor) -> list[list[float]]:
        if not losses.isfinite().all():
            raise CollapseError("Training diverged: a loss is not finite. Lower --learning-rate.")
        return losses.tolist()
