"""DPC between Office-31's amazon and dslr, and open sets: python -m benchmarks.branches DATA [PART ...]

DATA is as for accuracy.py.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import sffda
from benchmarks import accuracy
from benchmarks.accuracy import header, row
from sffda.analysis.metrics import score
from sffda.analysis.predictions import Predictions
from sffda.cli.process import prepare_process
from sffda.data.classes import read_classes
from sffda.data.sources import load_target
from sffda.methods.open_set import two_means
from sffda.settings import DEFAULT_MODEL

SAMPLE = 498  # all of dslr
ABLATIONS = ["both", "source-masks", "source", "vision-language-masks", "vision-language"]


def _pair(source, target):
    """The defaults, scored after each of their two epochs, and then the ablations, for one epoch each."""
    root = accuracy.ROOT
    with tempfile.TemporaryDirectory() as work:
        sffda.source_model(root / source, output=f"{work}/source")
        images = load_target(root / target)
        data = Path(work, "list.txt")
        data.write_text("\n".join(images.select(images.sample(SAMPLE)).file_names))
        options = {"root": root / target, "source_model": f"{work}/source"}

        metrics = sffda.adapt(data, method="dpc", evaluate_every=1, **options).metrics
        header(f"{source} to {target}", "accuracy")
        for name, scores in metrics["heads"].items():
            row(name, scores["accuracy"])
        row("one epoch: both-masks", metrics["epochs"][0]["image-only"]["accuracy"])
        for name in ABLATIONS:
            heads = sffda.adapt(data, config=f"ablations/dpc-{name}", epochs=1, **options).metrics["heads"]
            row(f"one epoch: {name}", heads["image-only"]["accuracy"])


def to_dslr():
    _pair("amazon", "dslr")


def to_amazon():
    _pair("dslr", "amazon")


def unknown():
    """The names of the first half of each set's classes, and then all names, on all of its images."""
    columns = "known accuracy", "unknown recall", "harmonic mean", "that of 2-means on confidence"
    header("set", "names", *columns, "rejected with all names", "by 2-means")
    for name in accuracy.SETS:
        task, folder = accuracy.prompts(accuracy.ROOT, name) | {"model": MODEL}, accuracy.ROOT / name
        wordings = list(read_classes(task.pop("classes")).wordings.items())
        half, whole = (
            (
                sffda.adapt(folder, classes=dict(some), unknown=True, **task).metrics["heads"]["image-only"],
                _by_confidence(folder, dict(some), task),
            )
            for some in (wordings[: len(wordings) // 2], wordings)
        )
        ours = (half[0][column] for column in ("known_accuracy", "unknown_recall", "harmonic_mean"))
        row(name, len(wordings) // 2, *ours, half[1]["harmonic_mean"], *(each["rejected"] for each in whole))


def _by_confidence(folder, classes, task):
    rows, names = sffda.predict(data=folder, classes=classes, **task), [*classes, "unknown"]
    scores = torch.tensor([each["score"] for each in rows])
    answers = torch.tensor([names.index(each["label"]) for each in rows])
    answers[scores < two_means(scores)[0]] = len(classes)
    predictions = Predictions.from_logits(torch.eye(len(names))[answers], "zero-shot")
    return score(predictions, load_target(folder).labels(names, open_set=True), names, open_set=True)


def profile():
    """Where the time of three steps on dslr goes, and how often a step enters each tower's blocks."""
    with tempfile.TemporaryDirectory() as work:
        sffda.source_model(accuracy.ROOT / "dslr", output=work)
        source = sffda.models.StockClassifier.from_pretrained(work)
    backbone = sffda.SffdaForImageClassification.from_backbone(MODEL, source.class_names)
    model = sffda.DpcForImageClassification.join(backbone, source, range(len(source.class_names)))
    args = sffda.TrainingArguments(**sffda.methods.METHODS["dpc"].training, max_steps=3)
    seconds, passes = Counter(), Counter()

    class Timed(sffda.DPC):
        def before_step(self, step, steps_per_epoch):
            if step == 0:
                _watch(self, seconds, passes)

    trainer = sffda.Trainer(
        model, Timed(), args, train_dataset=load_target(accuracy.ROOT / "dslr").dataset.select(range(48))
    )
    _time(trainer.accelerator, "backward", "backward", seconds)
    trainer.train()
    header("part of a step", "seconds")
    for name, total in seconds.items():
        row(name, f"{total / 3:.2f}")
    header("tower", "blocks", "block passes in a step")
    for name, total in passes.items():
        row(name, 12, total / 3)


def _watch(method, seconds, passes):
    model = method.model
    _time(method, "_prompt", "clean images: both branches, the maps and the masks", seconds)
    _time(method, "forward", "all forward passes", seconds)
    _time(method.context, "forward", "class prompts", seconds)
    for name, tower in {"vision-language, images": model.vision, "text": model.text}.items():
        for block in tower.blocks:
            block.layer_norm1.register_forward_hook(lambda *_, name=name: passes.update([name] * method.training))
    for block in model.source_tower.blocks:
        block.register_forward_hook(lambda *_: passes.update(["source"] * method.training))


def _time(owner, attribute, name, seconds):
    function = getattr(owner, attribute)

    def timed(*arguments):
        start, result = time.perf_counter(), function(*arguments)
        seconds[name] += time.perf_counter() - start
        return result

    setattr(owner, attribute, timed)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (to_dslr, to_amazon, unknown, profile)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, metavar="DATA")
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the backbone of the parts unknown and profile")
    arguments = parser.parse_args()
    accuracy.ROOT, MODEL = arguments.root, arguments.model
    prepare_process()
    for part in arguments.parts:
        parts[part]()
