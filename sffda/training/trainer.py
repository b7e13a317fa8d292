"""The one training loop."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import is_initialized
from accelerate.utils import set_seed
from torch import Tensor, nn

from sffda import distributed
from sffda.classifiers import Classifier
from sffda.config.training import TrainingArguments
from sffda.encoders.base import Encoder
from sffda.errors import UserError
from sffda.fast import cuda
from sffda.fast.compiling import compiled, repays_compiling
from sffda.fast.towers import FastEncoder
from sffda.features.streams import ImageStream, TextStream
from sffda.hardware import choose_hardware, deterministic_algorithms, short_of_memory
from sffda.methods.base import Batch, Method
from sffda.progress import progress_bar
from sffda.training.batches import EmbeddingBatches, TrainingBatches
from sffda.training.estimate import LESS_MEMORY
from sffda.training.freezing import trained_weights
from sffda.training.history import History
from sffda.training.optimization import Optimization
from sffda.training.replay import ReplayedStep
from sffda.training.schedule import Schedule
from sffda.training.step import Step
from sffda.training.tracking import tracked, tracker_names

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 60
# Alone, a head learns at its rate times this over the embeddings' width. Any faster, a student copies its teacher.
HEAD_EPOCHS_WIDTH = 50

type Batches = Callable[[Schedule, int], Iterator[Batch]]  # those of each step, from the given one on


class Trainer:
    """Minimises a method's losses over a dataset's `image` column and, if it needs them, its `caption` column.

    No other column is read. The model is trained in place and keeps the last step's weights.

    Args:
        resume: A file in which progress is saved, and from which it continues. It must belong to this very run.
        answers: Gives each head's classes under the present weights, for `evaluate_every`.
    """

    model: Any  # a view of the one that was given, which computes as training does

    def __init__(
        self,
        model: Classifier,
        method: Method,
        args: TrainingArguments | None = None,
        *,
        train_dataset: datasets.Dataset,
        resume: Path | None = None,
        answers: Callable[[], dict[str, list[int]]] | None = None,
    ) -> None:
        captions = train_dataset["caption"][:] if "caption" in train_dataset.column_names else []
        captioned = [row for row, caption in enumerate(captions) if caption and caption.strip()]
        self.rows = captioned if method.needs_captions else list(range(len(train_dataset)))
        args = args or TrainingArguments()
        self.args = args.resolved(len(self.rows), len(model.class_names), model.vision.model_type)
        self.original = model
        self.model = model.on_device(choose_hardware(self.args.precision, self.args.device), self.args)
        self.method = method
        self.resume = resume
        self.answers = answers
        self.history = History()
        self.trained_parameters = 0
        if len(self.rows) < 2:
            fix = " with a caption and has {}. Add captions." if method.needs_captions else " and has {}. Add some."
            raise UserError("Training needs two or more images" + fix.format(len(self.rows)))
        if min(len(self.rows), self.args.batch_size) < distributed.count():
            raise UserError("A batch has fewer images than there are processes. Raise --batch-size, or launch fewer.")

        self.accelerator = Accelerator(
            mixed_precision=None if is_initialized() else "no",  # A caller's own Accelerator has fixed it.
            log_with=tracker_names(self.args) or None,
            project_dir=self.args.logging_dir or "runs",
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
        )
        self.accelerator.native_amp = False  # The towers cast for themselves, and losses stay in fp32.
        self.accelerator.scaler = None
        self.images = ImageStream(self.model.vision, train_dataset.select(self.rows))
        texts = [captions[row] for row in self.rows] if method.needs_captions else None
        self.captions = TextStream(self.model.text, texts) if texts else None
        set_seed(self.args.seed)
        method.attach(self.model)
        method.prepare(len(self.rows))
        method.to(self.model.device)

    def train(self) -> list[dict[str, float]]:
        """Train, and return each step's losses."""
        args = self.args
        assert args.epochs
        schedule = Schedule(len(self.rows), args.epochs, args, args.max_steps)
        set_seed(args.seed)
        self.original.documents = {}  # An earlier card no longer describes it.
        if self.method.needs_captions:  # What the text tower learns from them, the backbone cannot give back.
            self.model.config.has_text_tower = True
        if repays_compiling(self.model.vision, schedule.steps) if args.compile is None else args.compile:
            for name in self.model.ENCODERS:
                setattr(self.model, name, compiled(getattr(self.model, name), strict=bool(args.compile)))
        images = self.images
        batches = TrainingBatches(
            images.encoder, images.dataset, self.captions, args, self.method.needs_pixels, self.rows
        )
        with tracked(self.accelerator, args), trained_weights(self.model, args) as weights:
            self.history = self._fit(self.method, weights, batches, schedule)
        self.finish()
        return self.history.losses

    def finish(self) -> None:
        """Finalise the method, and let it train its heads on the encoders as they are. `train` ends with this."""
        heads = self.method.finalize()
        if heads and self.args.head_epochs:
            captions = self.captions.embeddings() if self.captions else None
            batches = EmbeddingBatches(self.images.embeddings(), captions, self.model.device)
            self._fit(heads, [], batches, Schedule(len(self.rows), self.args.head_epochs, self.args))
        self.original.eval()

    def _fit(self, method: Method, towers: list[nn.Parameter], batches: Batches, schedule: Schedule) -> History:
        """Run one schedule. The later one, of the heads alone, is too short to be shared, saved or tracked."""
        first = method is self.method
        resume, every = (self.resume, self.args.evaluate_every) if first else (None, None)
        pace = 1 if first else min(1, HEAD_EPOCHS_WIDTH / self.model.vision.dim)
        optimization = Optimization(method, towers, self.args, pace)
        history = optimization.restore(resume) if resume else History()
        if history.losses:
            log.info("Continuing from step %d of %d.", len(history.losses), schedule.steps)
        if first:
            self.trained_parameters = sum(map(torch.numel, optimization.weights))
        module = self.accelerator.prepare_model(method, device_placement=False) if first else method
        step = Step(method, module, optimization, self.accelerator)
        take_step = ReplayedStep(step) if self._replays(method, optimization) else step
        coming = batches(schedule, len(history.losses))
        losses: list[dict[str, Tensor]] = []
        observed: list[dict[str, Any]] = []
        saved = time.monotonic()

        with (
            short_of_memory(LESS_MEMORY),
            deterministic_algorithms() if self.args.deterministic else nullcontext(),
            progress_bar("Training" if first else "Training the head", schedule.steps, "step") as bar,
        ):
            bar.update(len(history.losses))
            while (start := len(history.losses)) < schedule.steps:
                epoch = start // schedule.steps_per_epoch
                began = time.monotonic()
                if start % schedule.steps_per_epoch == 0:
                    method.eval().before_epoch(epoch, self._embed)
                method.train()
                for number in range(start, min((epoch + 1) * schedule.steps_per_epoch, schedule.steps)):
                    step_batches = list(islice(coming, schedule.batches_per_step))
                    set_seed((self.args.seed + number) % 2**32)  # so that a continued run draws as an unbroken one does
                    method.before_step(number, schedule.steps_per_epoch)
                    step.advance(number, schedule.steps)
                    record = take_step(step_batches)
                    losses.append(record.losses)
                    observed += [{"step": number, "epoch": epoch, **note} for note in record.notes]
                    bar.update()
                    if time.monotonic() - saved >= SECONDS_BETWEEN_SAVES:
                        break
                history.read(losses, observed)
                history.seconds += time.monotonic() - began
                bar.set_postfix(loss=f"{sum(history.losses[-1].values()):.3f}", refresh=False)
                for number, values in enumerate(history.losses[start:], start) if first else ():
                    self.accelerator.log(values, number)

                done = len(history.losses)
                if (
                    self.answers
                    and every
                    and (done % (every * schedule.steps_per_epoch) == 0 or done == schedule.steps)
                ):
                    with method.previewed():
                        history.answers[epoch + 1] = self.answers()
                if done == schedule.steps or time.monotonic() - saved >= SECONDS_BETWEEN_SAVES:
                    if resume and distributed.is_main():
                        optimization.save(resume, history)
                    saved = time.monotonic()
        method.requires_grad_(True).eval()
        return history

    def _replays(self, method: Method, optimization: Optimization) -> bool:
        """A graph holds neither a collective, nor a skipped fp16 step, nor the saved generators of checkpointing."""
        vision = self.model.vision
        if not (cuda.has_graphs(vision.device) and vision.static_shapes and method.is_replayable):
            return False
        are_ours = all(isinstance(encoder, FastEncoder) for encoder in self.model.encoders)
        suits_towers = are_ours and distributed.count() == 1 and not self.args.activation_checkpointing
        return not optimization.scaler.is_enabled() and (suits_towers or method is not self.method)

    def _embed(self, encoder: Encoder) -> Tensor:
        return ImageStream(encoder, self.images.dataset).embeddings().to(encoder.device)
