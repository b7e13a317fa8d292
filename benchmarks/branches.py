"""DPC between Office-31's amazon and dslr: python -m benchmarks.branches DATA [PART ...]

DATA is as for accuracy.py.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import sffda
from benchmarks import accuracy
from benchmarks.feature_files import SHORT_NAMES
from benchmarks.printing import header, row
from sffda.classifiers import StockClassifier
from sffda.cli.process import prepare_process
from sffda.config.files import packaged
from sffda.config.methods import METHODS
from sffda.data.sources import load_target

TEMPLATE = "a photo of a {}"
ABLATIONS = [name for name in packaged() if name.startswith("ablations/dpc-") and name != "ablations/dpc-both-masks"]


def _pair(source, target, ablations, **fine_tuning):
    header(f"{source} to {target}", "each head's accuracy")
    with tempfile.TemporaryDirectory() as work:
        sffda.source_model(accuracy.ROOT / source, output=work, **fine_tuning)
        for config in ("ablations/dpc-both-masks", *ablations):
            options = {"source_model": work, "model": MODEL, "template": TEMPLATE, "config": config}
            heads = sffda.adapt(accuracy.ROOT / target, **options).metrics["heads"]
            row(config, ", ".join(f"{head} {scores['accuracy']:.1f}" for head, scores in heads.items()))


def to_dslr():
    """With masks, and without them as by default."""
    _pair("amazon", "dslr", ["ablations/dpc-both"], max_steps=40)


def to_amazon():
    _pair("dslr", "amazon", ["ablations/dpc-both"], epochs=2)


def ablations():
    """Every row of Table 5, in both of its readings."""
    _pair("amazon", "dslr", ABLATIONS, max_steps=40)


def profile():
    """Where the time of three steps on dslr goes, after two to warm up, and the block passes in a step."""
    with tempfile.TemporaryDirectory() as work:
        sffda.source_model(accuracy.ROOT / "dslr", output=work)
        source = StockClassifier.from_pretrained(work)
    backbone = sffda.SffdaForImageClassification.from_backbone(MODEL, source.class_names)
    model = sffda.DpcForImageClassification.join(backbone, source, range(len(source.class_names)))
    args = sffda.TrainingArguments(**METHODS["dpc"].training, max_steps=5)
    seconds, passes = Counter(), Counter()

    class Timed(sffda.DPC):
        def before_step(self, step, steps_per_epoch):
            if step == 2:
                _time(trainer.accelerator, "backward", "backward", seconds)
                _watch(self, seconds, passes)

    trainer = sffda.Trainer(
        model, Timed(mask_share=0.15), args, train_dataset=load_target(accuracy.ROOT / "dslr").dataset.select(range(80))
    )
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
            block.layer_norm2.register_forward_hook(lambda *_, name=name: passes.update([name] * method.training))
    for block in model.source_encoder.blocks:
        block.register_forward_hook(lambda *_: passes.update(["source"] * method.training))


def _time(owner, attribute, name, seconds):
    function = getattr(owner, attribute)

    def timed(*arguments):
        start, result = time.perf_counter(), function(*arguments)
        seconds[name] += time.perf_counter() - start
        return result

    setattr(owner, attribute, timed)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (to_dslr, to_amazon, ablations, profile)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, metavar="DATA")
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--model", default=SHORT_NAMES["clip"], help="the backbone")
    arguments = parser.parse_args()
    accuracy.ROOT, MODEL = arguments.root, arguments.model
    prepare_process()
    for part in arguments.parts:
        parts[part]()
