"""Whole runs with captions, from the images: python -m benchmarks.accuracy DATA [PART ...] [--model ID]

DATA holds amazon/, dslr/, trashnet/ and eurosat/ with a subfolder for each class, their captions as
captions/<set>.*, and eurosat-classes.json.
"""

import argparse
import json
import os
import random
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import sffda
from benchmarks.printing import header, row
from sffda.cli.process import prepare_process
from sffda.config.dssg import DSSGConfig
from sffda.config.files import packaged
from sffda.config.methods import METHODS
from sffda.config.settings import DEFAULT_MODEL
from sffda.data.sources import load_target
from sffda.errors import CollapseError
from sffda.files import read_csv

SETS = ("dslr", "trashnet", "eurosat", "amazon")
SEEDS = (2020, 2026, 2027)
MODEL = DEFAULT_MODEL


def prompts(root, name):
    """A set's class names and template."""
    if name == "eurosat":
        return {"classes": root / "eurosat-classes.json", "template": "a centered satellite photo of {}."}
    return {"classes": sorted(folder.name for folder in (root / name).iterdir())}


def captions(name):
    return next((ROOT / "captions").glob(f"{name}.*"))


def accuracy(pairs):
    """Of (file name, label), against the folders."""
    return 100.0 * mean(name.partition("/")[0] == label for name, label in pairs)


@dataclass(frozen=True)
class Run:
    zero_shot: float
    final: float
    reloaded: float | None
    metrics: dict


def adapt(name, cold=False, reload=False, **options):
    """One saved run, scored from its predictions.csv. A `cold` one starts with an empty cache."""
    with tempfile.TemporaryDirectory() as work:
        with patch.dict(os.environ, {"SFFDA_CACHE": f"{work}/cache"} if cold else {}):
            output = Path(work) / "out"
            result = sffda.adapt(ROOT / name, model=MODEL, output=output, **prompts(ROOT, name), **options)
        rows = read_csv(output / "predictions.csv", ("file_name", "zero_shot", "label"))
        again = (
            accuracy((row["file_name"], row["label"]) for row in sffda.predict(output, ROOT / name)) if reload else None
        )
    return Run(accuracy(row[:2] for row in rows), accuracy(row[::2] for row in rows), again, result.metrics)


@cache
def dssg_run(name, seed):
    """The first seed's run is also the one whose cost is reported."""
    return adapt(name, method="dssg-pac", captions=captions(name), seed=seed, reload=True, cold=seed == SEEDS[0])


def dssg():
    """DSSG-PAC on the tail, as recipes/dssg.py runs it."""
    header("set", "zero-shot", "student", "image-only, after reloading", "student by seed", "image-only by seed")
    for name in CHOSEN:
        runs = [dssg_run(name, seed) for seed in SEEDS]
        columns = [run.final for run in runs], [run.reloaded for run in runs]
        row(name, runs[0].zero_shot, *map(mean, columns), *(" ".join(f"{x:.1f}" for x in each) for each in columns))


def _trained(title, **options):
    header(title, "zero-shot", "student", "image-only, after reloading", "steps")
    for name in CHOSEN:
        run = adapt(name, captions=captions(name), reload=True, **options)
        row(name, run.zero_shot, run.final, run.reloaded, len(run.metrics["losses"]))


def lora():
    """DSSG-PAC with adapters in place of the tail."""
    _trained("lora", method="dssg-pac", train="lora")


def full():
    """DSSG on every weight with the short schedule, and two rows of its Table V."""
    _trained("full", method="dssg", train="full")
    for name in ("without-cmkd", "without-dsg"):
        _trained(name, config=f"ablations/{name}", train="full", keep_collapsed=True)


def variants():
    """Every variant of DSSG, and the ablations of its Table V, on trashnet with the first seed."""
    header("method", "student", "image-only")
    ablations = [name for name in packaged() if name.startswith("ablations/without-")]
    for name in (*(name for name, entry in METHODS.items() if entry.options is DSSGConfig), *ablations):
        try:
            metrics = adapt(
                "trashnet", captions=captions("trashnet"), **{"config" if "/" in name else "method": name}
            ).metrics
        except CollapseError:
            row(name, "collapsed", "collapsed")
            continue
        heads = metrics["heads"] | metrics["left_out"]
        student = f"{heads['student']['accuracy']:.1f}{' (left out)' if metrics['left_out'] else ''}"
        row(name, student, heads["image-only"]["accuracy"])


def cost():
    """From reading DATA to the last prediction, with the model's loading and an empty cache."""
    header("set", "zero-shot", "the default", "with captions", "DSSG-PAC")
    for name in CHOSEN:
        runs = [
            adapt(name, cold=True, method="zero-shot"),
            adapt(name, cold=True),
            adapt(name, cold=True, captions=captions(name)),
            dssg_run(name, SEEDS[0]),
        ]
        first, *others = (run.metrics["seconds"] for run in runs)
        row(name, f"{first:.0f} s", *(f"{seconds:.0f} s ({seconds / first:.2f}x)" for seconds in others))


def default():
    """Shuffled captions describe other images, and must do no harm."""
    header("set", "zero-shot", "no captions", "uniform prior", "with captions", "shuffled captions")
    for name in SETS:
        target = load_target(ROOT / name, captions=captions(name))
        texts = random.Random(0).sample(target.captions, len(target))
        with tempfile.TemporaryDirectory() as work:
            shuffled = Path(work, "captions.json")
            shuffled.write_text(json.dumps(dict(zip(target.file_names, texts, strict=True))))
            options = {}, {"class_prior": "uniform"}, {"captions": captions(name)}, {"captions": shuffled}
            runs = [adapt(name, **each) for each in options]
        row(name, runs[0].zero_shot, *(run.final for run in runs))


def precision():
    """The top labels of `predict` at its default precision and in fp32, on up to 300 images of each set."""
    header("set", "images", "zero-shot labels that agree", "adapted labels that agree")
    for name in SETS:
        some = load_target(ROOT / name).dataset.shuffle(seed=0)
        some = some.select(range(min(300, len(some))))
        shares = []
        for method in ("zero-shot", "auto"):
            model = sffda.adapt(ROOT / name, model=MODEL, method=method, **prompts(ROOT, name)).model
            fast, exact = (sffda.predict(model, some, precision=each) for each in ("auto", "fp32"))
            shares.append(100.0 * mean(a["label"] == b["label"] for a, b in zip(fast, exact, strict=True)))
        row(name, len(some), *shares)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cost, dssg, lora, full, variants, default, precision)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, metavar="DATA")
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the backbone")
    parser.add_argument("--sets", nargs="+", default=SETS[:2], help="for the parts cost, dssg, lora and full")
    arguments = parser.parse_args()
    ROOT = arguments.root
    MODEL = arguments.model
    CHOSEN = arguments.sets
    prepare_process()
    for part in arguments.parts:
        parts[part]()
