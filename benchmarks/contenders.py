"""The work that speed.py times, one job in each process: python contenders.py JOB ARGUMENTS...

A job that measures part of its own run prints the seconds as its last line.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import plain
import synthetic
import torch
from PIL import Image

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH, CLASSES = 32, 65
WARM_UP, STEPS = (10, 50) if DEVICE.type == "cuda" else (5, 3)


def now():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def median_step(starts):
    return statistics.median(end - start for start, end in zip(starts[WARM_UP:], starts[WARM_UP + 1 :], strict=False))


def plain_step(checkpoint, images, anchors, precision):
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

    tokenizer, processor = AutoTokenizer.from_pretrained(checkpoint), AutoImageProcessor.from_pretrained(checkpoint)

    def tokenize(texts):
        return tokenizer(texts, padding="max_length", return_tensors="pt").input_ids

    def collate(rows):
        pictures = [Image.open(Path(images) / name).convert("RGB") for name, _ in rows]
        return processor(pictures, return_tensors="pt").pixel_values, tokenize([text for _, text in rows])

    prompts = tokenize([plain.TEMPLATE.format(name) for name in synthetic.class_names(CLASSES)]).to(DEVICE)
    method = plain.PlainDSSG(AutoModel.from_pretrained(checkpoint), prompts, anchors == "pac").to(DEVICE).train()
    optimizer, scaler = method.optimizer(), torch.amp.GradScaler(DEVICE.type, enabled=precision == "fp16")
    autocast = torch.autocast(DEVICE.type, torch.half if precision == "fp16" else torch.bfloat16, precision != "fp32")
    rows = list(json.loads(Path(images).with_suffix(".json").read_text()).items())
    workers = 8 if DEVICE.type == "cuda" else 0
    loader = torch.utils.data.DataLoader(rows, BATCH, num_workers=workers, collate_fn=collate, pin_memory=bool(workers))
    with autocast:
        method.calibrate()
    starts = []
    for pixels, ids in loader:
        starts.append(now())
        if len(starts) > WARM_UP + STEPS:
            break
        with autocast:
            loss = method(pixels.to(DEVICE, non_blocking=True), ids.to(DEVICE, non_blocking=True), torch.tensor(0.5))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    print(median_step(starts))


def our_step(checkpoint, images, anchors, precision, variant):
    import sffda
    from sffda.cli.process import keep_freed_memory
    from sffda.data.sources import load_target

    class Timed(sffda.DSSG):
        is_replayable = True

        def before_step(self, step, steps_per_epoch):
            starts.append(now())
            if len(starts) > WARM_UP + STEPS:
                print(median_step(starts))
                sys.exit()
            super().before_step(step, steps_per_epoch)

    if variant != "plain allocator":
        keep_freed_memory()
    starts = []
    model = sffda.SffdaForImageClassification.from_backbone(checkpoint, synthetic.class_names(CLASSES))
    dataset = load_target(images, captions=Path(images).with_suffix(".json")).dataset
    options = {"compile": DEVICE.type == "cuda", "deterministic": variant == "deterministic"}
    as_in_the_plain_loop = {"train": "full", "optimizer": "sgd", "patch_dropout": 0, "gradient_limit": 0}
    args = sffda.TrainingArguments(**as_in_the_plain_loop, precision=precision, **options)
    sffda.Trainer(model, Timed(anchors=anchors), args, train_dataset=dataset).train()


def baseline_predict(kind, checkpoint, images, precision):
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    predict = partial(plain.predict_by_loop, dtype=dtype) if kind == "loop" else plain.predict_by_pipeline
    files = sorted(Path(images).iterdir())
    assert len(predict(checkpoint, files, synthetic.class_names(31), DEVICE)) == len(files)


def shortest(function, clock=now):
    """Of three calls, after one to warm up."""
    seconds = []
    for _ in range(4):
        start = clock()
        function()
        seconds.append(clock() - start)
    return min(seconds[1:])


def loading(contender, images):
    """From files to uint8 batches, on one core. Ours also hashes each file."""
    from transformers import SiglipImageProcessorPil

    from sffda.data.loader import ImageDataset
    from sffda.data.preprocessing import Preprocessor
    from sffda.data.sources import load_target

    torch.set_num_threads(1)
    files = sorted(Path(images).iterdir())
    batches = [range(start, min(start + BATCH, len(files))) for start in range(0, len(files), BATCH)]
    ours = ImageDataset(load_target(images).dataset, [Preprocessor(SiglipImageProcessorPil())])
    load = ours.load if contender == "ours" else lambda rows: plain.load_by_pillow(files[rows.start : rows.stop])
    print(shortest(lambda: all(load(rows) is not None for rows in batches), time.process_time))


@torch.no_grad()
def encoding(contender, checkpoint, precision):
    """One batch of pixel values through the image tower."""
    import sffda
    from sffda.cli.process import keep_freed_memory
    from sffda.hardware import choose_hardware

    keep_freed_memory()
    pixels = torch.randn(BATCH, 3, 224, 224)
    if contender == "openvino":
        print(shortest(partial(plain.openvino_encoder(checkpoint, BATCH, precision), pixels.numpy())))
        return
    model = sffda.SffdaForImageClassification.from_pretrained(checkpoint).on_device(choose_hardware(precision))
    print(shortest(partial(model.vision.encode, pixels)))


def feeding(checkpoint, images):
    """The processor time that `sffda predict` takes in its main process, with a worker and a free encoder."""
    from sffda.cli import main
    from sffda.cli.process import prepare_process
    from sffda.features import streams

    prepare_process()
    torch.set_num_threads(1)
    os.environ["SFFDA_WORKERS"] = "1"
    embeddings = torch.randn(4 * BATCH, 768)
    with (
        patch("sffda.fast.towers.FastImageEncoder.encode", lambda _, pixels: embeddings[: len(pixels)]),
        patch.object(streams, "batch_size", lambda *_: len(embeddings)),  # a GPU's
        tempfile.TemporaryDirectory() as folder,
    ):
        for data in (next(Path(images).iterdir()), images):  # The first call only warms up.
            start = time.process_time()
            main(["predict", checkpoint, str(data), "--device=cpu", "--precision=fp32", f"--output={folder}/p.csv"])
        print(time.process_time() - start)


def loaded_call(interface, checkpoint, images, count):
    """One call on `count` images that it has not seen, with the model loaded and warm."""
    from transformers import pipeline

    files, names = [str(file) for file in sorted(Path(images).iterdir())], synthetic.class_names(31)
    if interface == "stock":
        options = {"candidate_labels": names, "hypothesis_template": plain.TEMPLATE}
        stock = pipeline("zero-shot-image-classification", model=checkpoint, device=DEVICE)
        calls = {"stock": lambda some: stock(some, **options)}
    else:
        import datasets

        import sffda

        model = sffda.SffdaForImageClassification.from_pretrained(checkpoint)
        ours = pipeline("image-classification", model=checkpoint, device=DEVICE, trust_remote_code=True)
        features = datasets.Features(image=datasets.Image())
        calls = {
            "api": lambda some: sffda.predict(model, datasets.Dataset.from_dict({"image": some}, features)),
            "pipeline": lambda some: ours(some, batch_size=BATCH),
        }
    calls[interface](files[-1:])
    start = now()
    calls[interface](files[: int(count)])
    print(now() - start)


def clustered_embeddings(images, classes):
    """Random embeddings of images, and noisy ones of their classes' prompts. Image i is of class i % classes."""
    from sffda.cli.process import keep_freed_memory

    keep_freed_memory()
    torch.manual_seed(0)
    centres = torch.nn.functional.normalize(torch.randn(classes, 768), dim=1)
    embeddings = torch.randn(images, 768).mul_(0.08).add_(centres[torch.arange(images) % classes])
    embeddings /= embeddings.norm(dim=1, keepdim=True)
    return embeddings, centres + 0.05 * torch.randn_like(centres)


def solver(images, classes):
    """The default's solver and its head alone, on one view."""
    from sffda import solve
    from sffda.solvers.linear_head import fit_linear_head

    embeddings, texts = clustered_embeddings(int(images), int(classes))
    start = now()
    fit_linear_head(embeddings, solve(embeddings, texts).logits, 10 * texts)
    print(now() - start)


def learning_again(images, classes):
    """Learning from four labels a class and choosing the next ten images, once the label-free solution exists."""
    from sffda import solve
    from sffda.solvers.few_labels import learn
    from sffda.solvers.problem import UNLABELLED
    from sffda.solvers.selection import choose_images

    label_free = solve(*clustered_embeddings(int(images), int(classes)))
    rows = torch.arange(int(images))
    labels = torch.where(rows < 4 * int(classes), rows % int(classes), UNLABELLED)
    start = now()
    choose_images(label_free, learn(label_free, labels), rows, 10)
    print(now() - start)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
