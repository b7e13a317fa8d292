import os

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["ACCELERATE_MIXED_PRECISION"] = "fp32"  # so that results do not depend on the processor
os.environ["OMP_NUM_THREADS"] = "1"  # Tiny models gain nothing from threads, and stall on a busy machine.

import pytest

import sffda
from sffda.data.sources import load_target
from tests import shapes


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SFFDA_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    return {family: shapes.pretrain(family, tmp_path_factory.mktemp(family)) for family in ("clip", "siglip")}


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
