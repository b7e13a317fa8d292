"""Which images each step sees."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sffda.config.training import TrainingArguments


@dataclass(frozen=True)
class Schedule:
    """An epoch is shuffled from the seed, and the images that do not fill a last step are dropped."""

    images: int
    epochs: int
    args: TrainingArguments
    max_steps: int | None = None

    @property
    def batch_size(self) -> int:
        return min(self.args.batch_size, self.images)

    @property
    def batches_per_step(self) -> int:
        return min(self.args.gradient_accumulation_steps, self.images // self.batch_size)

    @property
    def steps_per_epoch(self) -> int:
        return self.args.steps_per_epoch(self.images)

    @property
    def steps(self) -> int:
        planned = self.epochs * self.steps_per_epoch
        return min(planned, self.max_steps or planned)

    def batches(self, step: int) -> Iterator[tuple[int, list[int]]]:
        """The epoch and the rows of each batch, from this step to the end."""
        while step < self.steps:
            epoch, done = divmod(step, self.steps_per_epoch)
            order = np.random.default_rng([self.args.seed, epoch]).permutation(self.images)
            shape = self.steps_per_epoch, self.batches_per_step, self.batch_size
            rest = order[: np.prod(shape)].reshape(shape)[done:][: self.steps - step]
            yield from ((epoch, rows.tolist()) for rows in rest.reshape(-1, self.batch_size))
            step += len(rest)
