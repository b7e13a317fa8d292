"""The small and the int8 export: accuracy on images that they did not learn from, size and speed.

    python -m benchmarks.exports FEATURES                                 # the small export's accuracy
    python -m benchmarks.exports FEATURES --data DATA --run RUN --parts int8 speed

RUN is any default run with the backbone of FEATURES. Speed is in processor time on one thread, so other work on the
machine does little to it.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.answers import Answer, Run, run_default
from benchmarks.feature_files import load_sets, parser_for
from benchmarks.printing import header, row
from benchmarks.trials import LONG_TAIL, Trial, halves, percent, subset
from sffda.classifiers import SffdaForImageClassification as Model
from sffda.config.settings import DEFAULT_SECOND_MODEL
from sffda.data.sources import load_target
from sffda.data.target import Target
from sffda.exports.base import megabytes, pixel_batches
from sffda.exports.int8 import CALIBRATION_IMAGES, encode, trace_encoders, write_int8
from sffda.exports.quantization import quantize
from sffda.exports.small import SmallClassifier
from sffda.exports.speed import measure_speed
from sffda.exports.teacher import taught_by_run
from sffda.hub.loading import load_adapted
from sffda.run.saved import run_target
from sffda.solvers.distillation import Teacher, cross_validate, distil, fit_correction
from sffda.solvers.linear_head import fit_linear_head, fit_probe

PARTS = ("small", "int8", "speed")


def print_small(sets: Sequence[Trial], seeds: Sequence[int]) -> None:
    header("on unseen halves", "the run's model", "small", "a logistic probe", "agreement", "as stated", "mean score")
    by_set = []
    for whole in sets:
        by_set.append(_small_on_halves(whole, seeds))
        row(whole.domain, *by_set[-1])
    row("mean", *_means(by_set))
    row(LONG_TAIL, *_means([_small_on_halves(subset(whole, LONG_TAIL, seeds[0]), seeds[:1]) for whole in sets]))


def _small_on_halves(whole: Trial, seeds: Sequence[int]) -> list[float]:
    return _means([_small(seen, unseen) for seen, unseen in halves(whole, seeds)])


def _small(seen: Trial, unseen: Trial) -> list[float]:
    run = run_default(seen)
    head = _own_head(run)
    own = F.linear(unseen.features.images, *head).argmax(dim=1)
    classes = len(seen.weight)
    learned_from = seen.features.views["second"]
    new = unseen.features.views["second"]
    logits = F.linear(seen.features.images, *head)
    distilled = distil(learned_from, Teacher(logits, run.labels, run.scores, given=torch.zeros(len(logits)).bool()))
    small = Answer(unseen, F.linear(new, distilled.weight, distilled.bias).softmax(dim=1))
    probe = F.linear(new, *fit_probe(learned_from, F.one_hot(run.labels, classes).float())).argmax(dim=1)
    stated = percent(distilled.cross_validated == logits.argmax(dim=1))
    accuracies = [unseen.accuracy(labels) for labels in (own, small.labels, probe)]
    return [*accuracies, percent(small.labels == own), stated, 100 * float(small.scores.mean())]


def print_int8(sets: Sequence[Trial], seed: int, data: Path, model: Model, encoders: ir.Model, images: int) -> None:
    header("on unseen images", "fp32", "int8", "without the refit", "agreement", "without", "cosine, %", "without")
    by_set = []
    for whole in sets:
        seen, unseen = next(halves(whole, [seed]))
        by_set.append(
            _int8(seen, unseen.select(torch.arange(images)), load_target(data / whole.domain), model, encoders)
        )
        row(whole.domain, *(f"{figure:.2f}" for figure in by_set[-1]))
    row("mean", *(f"{figure:.2f}" for figure in _means(by_set)))


def _int8(seen: Trial, unseen: Trial, target: Target, model: Model, encoders: ir.Model) -> list[float]:
    """The refit is cross-validated on the few images that are encoded. An export fits it to more."""
    calibration = _images_of(seen.select(torch.arange(CALIBRATION_IMAGES)), target)
    graph = ir.to_proto(quantize(encoders, pixel_batches(model.vision, calibration, size=1)))
    rounded = encode(graph, model, _images_of(unseen, target))["backbone"]
    exact = unseen.features.images
    corrected = cross_validate(
        lambda rows, held: rounded[held] @ fit_correction(rounded[rows], exact[rows]), len(exact)
    )
    head = _own_head(run_default(seen))
    answers = [F.linear(each, *head).argmax(dim=1) for each in (exact, corrected, rounded)]
    agreements = [percent(each == answers[0]) for each in answers[1:]]
    cosines = [100 * float(F.cosine_similarity(each, exact).mean()) for each in (corrected, rounded)]
    return [*map(unseen.accuracy, answers), *agreements, *cosines]


def print_speed(run: Path, model: Model, encoders: ir.Model) -> None:
    header("export", "MB", "images a second", "against the model's own encoder")
    target = run_target(run)
    few = target.select(target.sample(CALIBRATION_IMAGES))
    small = SmallClassifier(DEFAULT_SECOND_MODEL, model)
    predicted, teacher = taught_by_run(model, run, None, few)
    writers = {
        "int8": lambda folder: write_int8(model, folder, encoders, few),
        "small": lambda folder: small.write(folder, predicted.target, teacher)[0],
    }
    for name, write in writers.items():
        with TemporaryDirectory() as folder:
            speed = measure_speed(model, write(Path(folder)), time.process_time)
            ratios = ", ".join(f"{ratio:.2f}x {precision}" for precision, ratio in speed["speedup"].items())
            row(name, megabytes(Path(folder)), speed["images_per_second"], ratios)


def _own_head(run: Run) -> tuple[Tensor, Tensor]:
    """The weight and bias that the run saves."""
    trial = run.trial
    if run.verdict == "hurt":
        return trial.weight, torch.zeros(len(trial.weight))
    return fit_linear_head(trial.features.images, run.solution.logits, trial.weight)


def _images_of(trial: Trial, target: Target) -> Target:
    rows = {name: row for row, name in enumerate(target.file_names)}
    return target.select([rows[name] for name in trial.features.ids])


def _means(rows: Sequence[Sequence[float]]) -> list[float]:
    return [mean(column) for column in zip(*rows, strict=True)]


@torch.no_grad()
def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["small"])
    parser.add_argument("--run", type=Path, help="a finished run, for the parts int8 and speed")
    parser.add_argument("--images", type=int, default=54, help="how many of each set go through int8")
    arguments = parser.parse_args()
    parts = set(arguments.parts)
    if parts - {"small"} and not (arguments.run and arguments.data):
        parser.error("the parts int8 and speed need --run and --data")
    torch.set_num_threads(1)
    sets = load_sets(arguments)
    if "small" in parts:
        print_small(sets, arguments.seeds)
    if parts - {"small"}:
        model = load_adapted(arguments.run)
        encoders = trace_encoders(model)
        if "speed" in parts:
            print_speed(arguments.run, model, encoders)
        if "int8" in parts:
            print_int8(sets, arguments.seeds[0], arguments.data, model, encoders, arguments.images)


if __name__ == "__main__":
    main()
