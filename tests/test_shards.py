"""The cache's files: a value comes back as it was put, or not at all."""

import random

import pytest
import torch
from safetensors.torch import save_file

import sffda
from sffda.captioners import local
from sffda.features import shards
from sffda.features.shards import DATA_SUFFIX, CacheNamespace, cut_shard

SHAPES = [(7,), (3, 5), (2, 3, 4)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.uint8]


def fill(namespaces, rng):
    """Batches of every kind, by several writers in turn."""
    values = {}
    for batch in range(12):
        tensors = (100 * torch.rand(rng.randint(1, 5), *rng.choice(SHAPES))).to(rng.choice(DTYPES))
        keys = [f"{batch}-{row}" for row in range(len(tensors))]
        rng.choice(namespaces).put(keys, tensors)
        values |= zip(keys, tensors, strict=True)
    return values


def assert_among(found, values):
    torch.testing.assert_close(found, {key: values[key] for key in found}, atol=0, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_values_come_back_from_several_writers_and_shards(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(shards, "MAX_RECENT", 8)
    values = fill([CacheNamespace(tmp_path, 500) for _ in range(3)], random.Random(seed))
    namespace = CacheNamespace(tmp_path, 500)
    found = namespace.get([*values, "absent"])
    assert found.keys() == values.keys() and "absent" not in namespace and len(namespace.shards) > 1
    assert_among(found, values)


@pytest.mark.parametrize("seed", range(40))
def test_damage_only_loses_values_and_they_can_be_put_again(tmp_path, seed):
    rng = random.Random(seed)
    values = fill([CacheNamespace(tmp_path, 1000)], rng)
    file = rng.choice(sorted(tmp_path.iterdir()))
    content = file.read_bytes()
    at = rng.randrange(len(content))
    file.write_bytes(content[:at] + rng.choice([b"", bytes([content[at] ^ 255]) + content[at + 1 :], content]))
    namespace = CacheNamespace(tmp_path, 1000)
    found = namespace.get(values)
    assert_among(found, values)
    for key in values.keys() - found.keys():
        namespace.put([key], values[key][None])
    assert namespace.get(values).keys() == values.keys()


def test_a_cut_shard_keeps_its_first_values(tmp_path):
    namespace = CacheNamespace(tmp_path, 10**6)
    namespace.put(list("abcde"), torch.ones(5, 13))  # of 100 bytes each, with the header and the index
    cut_shard(namespace.shards[0].with_suffix(DATA_SUFFIX), 399)
    assert (
        [key for key in "abcde" if key in CacheNamespace(tmp_path, 10**6)]
        == list(namespace.get("abcde"))
        == list("abc")
    )
    cut_shard(namespace.shards[0].with_suffix(DATA_SUFFIX), 99)
    assert not list(tmp_path.iterdir())


def test_a_cache_that_cannot_be_written_is_said_once_and_ends_nothing(tmp_path, caplog):
    namespace = CacheNamespace(tmp_path / "file/below", 1000)
    (tmp_path / "file").touch()
    for key in "ab":
        namespace.put([key], torch.ones(1, 2))
    assert caplog.text.count("Going on without the cache") == 1 and "a" not in namespace


def test_captions_that_release_0_3_cached_are_not_made_again(captioner, photos, cache, monkeypatch):
    image = photos / "cross/001.png"
    sffda.caption(image, captioner=captioner, caption_tokens=2)
    (folder,) = (cache / "captions").iterdir()
    for file in folder.iterdir():
        file.unlink()
    key = sffda.data.storage.content_key(image.read_bytes())
    save_file({"value": torch.tensor(list("a café".encode()), dtype=torch.uint8)}, folder / key)
    monkeypatch.setattr(local.LocalCaptioner, "describe", None)
    assert sffda.caption(image, captioner=captioner, caption_tokens=2)[0]["caption"] == "a café"
