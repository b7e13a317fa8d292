import atexit
import logging
import os
import shutil
import tempfile

os.environ["HF_HOME"] = tempfile.mkdtemp()
os.environ.pop("HF_TOKEN", None)
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["ACCELERATE_MIXED_PRECISION"] = "fp32"  # so that results do not depend on the processor
if not os.environ.get("SFFDA_TEST_GPU"):  # Most tests compare with a reference that is computed on the CPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["OMP_NUM_THREADS"] = "1"  # Tiny models gain nothing from threads, and stall on a busy machine.

import pytest

import sffda
from sffda.data.sources import load_target
from tests import shapes, tiny

atexit.register(shutil.rmtree, os.environ["HF_HOME"])


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SFFDA_CACHE", str(folder))
    yield folder
    logging.getLogger("sffda").handlers.clear()  # A command's handler holds this test's stderr.


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    return {family: shapes.pretrain(family, tmp_path_factory.mktemp(family)) for family in ("clip", "siglip")}


@pytest.fixture(scope="session")
def captioner(tmp_path_factory):
    return tiny.write_captioner(tmp_path_factory.mktemp("captioner"))


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A ViT that has learned from labels, mostly of the first domain."""
    folder = tmp_path_factory.mktemp("source")
    for index, (image, shape, _) in enumerate([*shapes.samples(96, seed=3), *shapes.samples(32, seed=6, shifted=True)]):
        (folder / "images" / shape).mkdir(parents=True, exist_ok=True)
        image.save(folder / "images" / shape / f"{index}.png")
    options = {"epochs": 40, "optimizer": "adamw", "augmentation": "none", "classes": shapes.SHAPES[::-1]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SFFDA_CACHE", str(folder / "cache"))
        sffda.source_model(folder / "images", output=folder / "model", model=tiny.write_vit(folder / "vit"), **options)
    return folder / "model"


@pytest.fixture(params=["clip", "siglip"])
def backbone(request, backbones):
    return backbones[request.param]


@pytest.fixture
def clip(backbones):
    """For tests of what lies around the model."""
    return backbones["clip"]


@pytest.fixture
def new_model(backbone):
    return lambda **options: sffda.SffdaForImageClassification.from_backbone(backbone, shapes.SHAPES, **options)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Forty images of the shifted domain, in class folders."""
    folder = tmp_path_factory.mktemp("data") / "photos"
    shapes.write_folder(folder, 40)
    return folder


@pytest.fixture(scope="session")
def captions(photos):
    return photos.with_suffix(".jsonl")


@pytest.fixture(scope="session")
def dataset(photos, captions):
    return load_target(photos, captions=captions).dataset


@pytest.fixture
def unjudged(monkeypatch):
    """Random weights have no sound answers for a collapse to be measured against."""
    monkeypatch.setattr("sffda.evaluation.checks.collapse", lambda *_: None)


@pytest.fixture
def few_patches(monkeypatch):
    """Patch dropout leaves the tiny models' 16 patches alone, but for this."""
    monkeypatch.setattr("sffda.data.augmentation.MIN_PATCHES", 1)
