"""Time sffda and its baselines in turn, on CUDA if there is one: python benchmarks/speed.py [PART ...]

Each contender runs in a fresh process with an empty cache. Nothing is downloaded, so `adapt` has no second encoder.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import contenders
import synthetic

import sffda
from sffda.cli.process import prepare_process
from sffda.hardware import DTYPES, choose_precision, matrix_rate

ON_GPU = contenders.DEVICE.type == "cuda"
PRECISION = choose_precision(contenders.DEVICE)
IMAGE_OPERATIONS = 2 * 197 * 12 * 12 * 768**2  # the matrix products of one image in a ViT-B/16
TOKEN_OPERATIONS = 2 * 12 * 12 * 512**2  # and of one token in CLIP's text tower

# A child inherits its parent's peak memory, so a small process stands between this one and the contender.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_bytes: int

    def __str__(self):
        return f"{self.seconds:.3g} s, {self.peak_bytes / 1e9:.1f} GB"


def timed(*command, own_clock=False, store=None):
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"SFFDA_CACHE": str(store or empty), "HF_HUB_OFFLINE": "1"}
        arguments = [sys.executable, "-c", MEASURE, sys.executable, *map(str, command)]
        start = time.perf_counter()
        done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr)
    lines = done.stdout.splitlines()
    return Timing(float(lines[-2]) if own_clock else seconds, int(lines[-1]))


def job(*arguments, own_clock=True):
    return timed(contenders.__file__, *arguments, own_clock=own_clock)


def command(*arguments, store=None):
    return timed("-m", "sffda", *arguments, store=store)


def report(work, ours, against, theirs, operations=None):
    rate = operations and operations / ours.seconds / matrix_rate(contenders.DEVICE, DTYPES[PRECISION])
    ratio, share = f"{theirs.seconds / ours.seconds:.2f}x", f"{rate:.0%}" if rate else ""
    print(f"| {work} | {ours} | {against} | {theirs} | {ratio} | {share} |", flush=True)


@cache
def backbone(family):
    return synthetic.write_backbone(WORK / family, family)


@cache
def adapted():
    sffda.SffdaForImageClassification.from_backbone(backbone("siglip"), synthetic.class_names(31)).save_pretrained(
        WORK / "ours"
    )
    return WORK / "ours"


@cache
def images(count, size=(512, 384)):
    return synthetic.write_images(WORK / f"{count}-{size[0]}", count, size)


def adapt(count, classes, store=None):
    names = ",".join(synthetic.class_names(classes))
    output = tempfile.mkdtemp(dir=WORK)
    models = "--model", backbone("siglip"), "--second-model", "none"
    return command("adapt", images(count), *models, "--classes", names, "--output", output, store=store)


def train():
    batch = contenders.BATCH
    inputs = backbone("clip"), images(batch * (contenders.WARM_UP + contenders.STEPS + 1))
    caption_tokens = sum(len(text.split()) + 2 for text in synthetic.captions(batch))
    for name, anchors, prompt_tokens in (("DSSG", "live", 2.5 * contenders.CLASSES), ("DSSG-PAC", "pac", 0)):
        # Only needed work counts: the last block's other tokens, and padding, do not.
        operations = 3 * (batch * IMAGE_OPERATIONS + (caption_tokens + prompt_tokens) * TOKEN_OPERATIONS) * 11 / 12
        theirs = job("plain_step", *inputs, anchors, PRECISION)
        ours = job("our_step", *inputs, anchors, PRECISION, "default")
        report(f"`full` {name} step", ours, "the plain loop", theirs, operations)
        if anchors == "live":
            variant = "deterministic" if ON_GPU else "plain allocator"
            ours = job("our_step", *inputs, anchors, PRECISION, variant)
            change = "with `--deterministic`" if ON_GPU else "without the command's allocator settings"
            report(f"the same, {change}", ours, "the plain loop", theirs, operations)


def predict():
    small, large = (20_000, 1_000) if ON_GPU else (250, 32)
    for count, size in ((small, (512, 384)), (large, (4000, 3000))):
        folder = images(count, size)
        ours = command("predict", adapted(), folder)
        theirs = job("baseline_predict", "loop", backbone("siglip"), folder, PRECISION, own_clock=False)
        work = f"`sffda predict`, {count:,} images of {size[0]}×{size[1]}"
        report(work, ours, "a DataLoader loop", theirs, count * IMAGE_OPERATIONS)


def start():
    ours = command("predict", adapted(), images(1))
    theirs = job("baseline_predict", "pipeline", backbone("siglip"), images(1), PRECISION, own_clock=False)
    report("`sffda predict`, one image", ours, "the zero-shot pipeline", theirs)


def load():
    for count, size in ((250, (512, 384)), (16, (4000, 3000))):
        ours, theirs = (job("loading", contender, images(count, size)) for contender in ("ours", "pillow"))
        report(f"loading {count} JPEGs of {size[0]}×{size[1]}, one core", ours, "a Pillow loop", theirs)


def feed(count=50_000):
    (WORK / "tiny").mkdir()
    for number, content in enumerate(synthetic.tiny_images(count)):
        (WORK / f"tiny/{number}.ppm").write_bytes(content)
    tiny = synthetic.write_backbone(WORK / "tiny-clip", "clip", tiny=True)
    sffda.SffdaForImageClassification.from_backbone(tiny, synthetic.class_names(31)).save_pretrained(WORK / "tiny-ours")
    ours = job("feeding", WORK / "tiny-ours", WORK / "tiny")
    print(f"| the main process of `sffda predict`, {count:,} images | {ours} | | | | |", flush=True)


def encode():
    if ON_GPU or not find_spec("openvino"):
        print("Skipped `encode`, which is for a CPU and needs the package openvino.", file=sys.stderr)
        return
    ours = job("encoding", "ours", adapted(), PRECISION)
    theirs = job("encoding", "openvino", backbone("siglip"), PRECISION)
    report(f"encoding {contenders.BATCH} images", ours, "OpenVINO", theirs, contenders.BATCH * IMAGE_OPERATIONS)


def python():
    for count in (1, 16):
        theirs = job("loaded_call", "stock", backbone("siglip"), images(17), count)
        for interface, name in (("api", "`sffda.predict`"), ("pipeline", "our checkpoint in a pipeline")):
            ours = job("loaded_call", interface, adapted(), images(17), count)
            report(
                f"{name}, loaded, {count} image{'s' * (count > 1)}",
                ours,
                "the zero-shot pipeline",
                theirs,
                count * IMAGE_OPERATIONS,
            )


@cache
def first_run():
    return adapt(600, 6, store=WORK / "store")


def reuse():
    first = first_run()
    report("`adapt` again with new names, 600 images", adapt(600, 7, store=WORK / "store"), "the first run", first)


def scale():
    small = adapt(60, 6)
    report("`adapt`, 60 images, 6 classes", small, "600 images", first_run())
    report("`adapt`, 60 images, 6 classes", small, "60 classes", adapt(60, 60))
    small = job("solver", 10_000, 31)
    report("the solver, 10,000 images, 31 classes", small, "100,000 images", job("solver", 100_000, 31))
    report("the solver, 10,000 images, 31 classes", small, "310 classes", job("solver", 10_000, 310))
    small = job("learning_again", 1_000, 31)
    report("learning again, 1,000 images, 31 classes", small, "20,000 images", job("learning_again", 20_000, 31))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (train, predict, start, load, feed, encode, python, reuse, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    chosen = [parts[name] for name in parser.parse_args().parts]
    prepare_process()
    print(f"{contenders.DEVICE}, {PRECISION}, {matrix_rate(contenders.DEVICE, DTYPES[PRECISION]) / 1e9:.0f} GFLOP/s\n")
    print("| work | time, peak memory | against | time, peak memory | ratio | share of the matrix rate |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        WORK = Path(folder)
        for part in chosen:
            part()
