"""The loader against Pillow and the stock processors, and its worker processes against none."""

import random
import shutil
from collections import Counter, namedtuple

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps

import sffda
from sffda.data import loader, storage, workers
from sffda.data.augmentation import augment, before_augmentation
from sffda.data.preprocessing import BYTES, Preprocessor
from sffda.training import batches
from tests.helpers import run, same_weights
from tests.shapes import SHAPES

CPU = torch.device("cpu")
PROCESSORS = {
    "clip": transformers.CLIPImageProcessorPil,
    "siglip": transformers.SiglipImageProcessorPil,
    "vit": transformers.ViTImageProcessorPil,
    "dinov2": lambda: transformers.BitImageProcessorPil(size={"shortest_edge": 256}),
}


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(64, 192, size=(height, width, 3), dtype=np.uint8))


@pytest.mark.parametrize("size", [(512, 384), (301, 777), (40, 30), (224, 224), (2400, 1800)])
@pytest.mark.parametrize("name", PROCESSORS)
def test_pixels_are_the_stock_processors_within_rounding(name, size):
    processor = PROCESSORS[name]()
    preprocess = Preprocessor(processor)
    image = noise(*size)
    ours = preprocess.collate([preprocess(image)], CPU)
    levels = (ours - processor(image, return_tensors="pt").pixel_values).abs() * 255 * min(processor.image_std)
    assert preprocess.is_plain and levels.max() < 2.01 and levels.mean() < 0.5


@pytest.mark.parametrize("settings", [{"resample": 1}, {"size": {"shortest_edge": 100}}, {"do_resize": False}])
def test_any_other_processor_takes_its_own_steps(settings):
    processor = transformers.CLIPImageProcessorPil(**settings)
    preprocess = Preprocessor(processor)
    image = noise(300, 200)
    assert torch.equal(preprocess.collate([preprocess(image)], CPU), processor(image, return_tensors="pt").pixel_values)


def test_a_resized_crop_is_a_box_of_half_the_image_or_more():
    across = torch.arange(256, dtype=torch.uint8).expand(256, -1)
    image = torch.stack([across, across.T, across, across], dim=2)  # Each pixel holds its own place.
    seeds = list(map(str, range(40)))
    crops = augment(image.expand(40, -1, -1, -1), "resized-crop", 224, seeds).float()
    widths = (crops[:, 0, -1, 0] - crops[:, 0, 0, 0]) / 255
    heights = (crops[:, -1, 0, 1] - crops[:, 0, 0, 1]) / 255
    areas = widths.abs() * heights
    aspects = widths.abs() / heights
    assert 0.49 < areas.min() < 0.6 and 0.85 < areas.max() <= 1
    assert 0.74 < aspects.min() < 0.85 and 1.2 < aspects.max() < 1.35
    assert 10 < (widths < 0).sum() < 30
    assert torch.equal(augment(image[None], "resized-crop", 224, seeds[7:8])[0].float(), crops[7])


def test_a_crop_is_that_of_pillow_and_follows_its_seed():
    image = noise(256, 256)
    stretched = torch.from_numpy(before_augmentation(Preprocessor(PROCESSORS["clip"]()), "crop")(image)[BYTES])
    seeds = list("abcdef")
    flips = set()
    for seed, ours in zip(seeds, augment(stretched.expand(6, -1, -1, -1), "crop", 224, seeds), strict=True):
        rng = random.Random(seed)
        left, top = rng.randint(0, 32), rng.randint(0, 32)
        crop = image.crop((left, top, left + 224, top + 224))
        flips.add(flip := rng.random() < 0.5)
        assert np.array_equal(ours[..., :3], ImageOps.mirror(crop) if flip else crop)
    assert flips == {True, False}


@pytest.fixture
def reads(monkeypatch):
    """How often each file has been read."""
    counts = Counter()
    read = storage._read
    monkeypatch.setattr(
        storage, "_read", lambda image: counts.update([image["path"]] * (not image["bytes"])) or read(image)
    )
    return counts


def test_each_file_is_read_once(clip, photos, tmp_path, reads):
    sffda.adapt(photos, model=clip, output=tmp_path, max_images=30)
    assert list(reads.values()) == [1] * 40
    sffda.predict(tmp_path, photos)
    assert list(reads.values()) == [2] * 40


@pytest.mark.parametrize("free", [10**9, 1000], ids=["shared memory", "a small /dev/shm"])
def test_workers_give_the_predictions_of_none(clip, photos, tmp_path, monkeypatch, caplog, reads, free):
    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "cross/broken.png").write_text("no image")
    expected = sffda.predict(clip, folder)
    reads.clear()
    caplog.clear()
    are_shared = set()
    pin = loader.ImageBatch.converted

    def converted(batch, convert):
        are_shared.update(torch.is_tensor(view[BYTES]) for view in batch.views)
        return pin(batch, convert)

    monkeypatch.setattr(loader.ImageBatch, "converted", converted)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(free))
    monkeypatch.setenv("SFFDA_WORKERS", "2")
    monkeypatch.setenv("SFFDA_CACHE", str(tmp_path / "empty"))
    assert sffda.predict(clip, folder) == expected == sffda.predict(clip, folder)
    assert not reads and caplog.text.count("Skipped 'cross/broken.png': not an image") == 2
    assert are_shared == {free > 1000} or torch.cuda.is_available()  # Pinning makes tensors of arrays.


UNGUARDED = """
import multiprocessing, sys, sffda
print("started")
multiprocessing.set_start_method("spawn")
print(len(sffda.predict(*sys.argv[1:])))
"""


def test_spawned_workers_do_not_run_the_users_script_again(clip, photos, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    assert run(tmp_path / "script.py", clip, photos, SFFDA_WORKERS=1).stdout.split() == ["started", "40"]


@pytest.mark.parametrize("options", [{"train": "full"}, {"augmentation": "flip"}, {"train": "lora"}, {}])
def test_a_small_set_is_decoded_once_and_trains_as_a_large_one_does(clip, dataset, monkeypatch, reads, options):
    def trained():
        model = sffda.SffdaForImageClassification.from_backbone(clip, SHAPES)
        args = sffda.TrainingArguments(epochs=3, head_epochs=0, batch_size=8, deterministic=True, **options)
        sffda.Trainer(model, sffda.DSSG(), args, train_dataset=dataset).train()
        return model

    resident = trained()
    assert set(reads.values()) == {1} or not options  # The tail's cached activations are found by content.
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(batches, "RESIDENT_SHARE", 0)
    monkeypatch.setenv("SFFDA_WORKERS", "2")
    assert same_weights(resident, trained())


def test_the_number_of_workers(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none: "forkserver")  # as after a progress bar
    assert [workers.worker_count(tasks, needed=True) for tasks in (1, 8, 1000)] == [0, 4, 15]
    assert workers.worker_count(1000, needed=False) == 0
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert workers.worker_count(1000, needed=True) == 3
    monkeypatch.setenv("SFFDA_WORKERS", "many")
    with pytest.raises(sffda.UserError, match="SFFDA_WORKERS is not a number"):
        workers.worker_count(1000, needed=True)
