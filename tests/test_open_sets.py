import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

import sffda
from sffda.run import dispatch
from sffda.solvers import open_set
from sffda.solvers.open_set import two_means
from tests import shapes
from tests.helpers import GENTLE, MASKS, column, command
from tests.shapes import SHAPES
from tests.test_solver import problem_of


def test_two_means_by_hand():
    assert two_means(torch.tensor([9.0, 1, 3, 11, 10])) == 6


def find_unknown(embeddings, logits, expected=False):
    return open_set.find_unknown(problem_of(embeddings, logits, second=embeddings), expected)


def clusters(sizes, prominences):
    """A cluster of embeddings for each size, whose logits favour one class by its prominence."""
    generator = torch.Generator().manual_seed(0)
    groups = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    embeddings = F.normalize(
        torch.eye(len(sizes), 80)[groups] + 0.05 * torch.randn(len(groups), 80, generator=generator)
    )
    logits = F.one_hot(groups % 3) * torch.tensor(prominences)[groups, None] + torch.randn(
        len(groups), 3, generator=generator
    )
    return embeddings, logits, groups


@pytest.mark.parametrize("strangers", [0, 4, 40, 400])
def test_unknown_images_are_found_in_any_number_and_never_invented(strangers):
    embeddings, logits, groups = clusters([40, 40, 40, strangers], [12, 10, 9, 0])
    assert torch.equal(find_unknown(embeddings, logits), groups == 3)


def test_classes_that_resemble_one_another_are_not_unknown():
    embeddings, logits, groups = clusters([40, 40, 40], [12, 2, 2])
    logits[groups > 0, 1:] += 10
    assert not find_unknown(embeddings, logits).any()
    assert not find_unknown(*clusters([40, 40, 40], [12, 3, 3])[:2]).any()  # nor are classes that are merely hard


def test_images_that_stand_out_less_but_clearly_are_not_unknown():
    assert not find_unknown(*clusters([40, 40, 40, 20, 20, 20], [15, 15, 15, 10, 10, 10])[:2]).any()


@pytest.mark.parametrize("scale", [0.1, 10])
def test_the_scale_of_the_logits_does_not_matter(scale):
    embeddings, logits, groups = clusters([40, 40, 40, 80], [12, 10, 9, 0])
    assert torch.equal(find_unknown(embeddings, scale * logits), groups == 3)


def test_where_the_backbone_knows_no_class_well_unknown_images_must_be_expected():
    embeddings, logits, groups = clusters([40, 40, 40, 80], [3, 3, 3, 0])
    assert not find_unknown(embeddings, logits).any()
    assert (find_unknown(embeddings, logits, expected=True) == (groups == 3)).float().mean() > 0.9


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Shapes of the domain that the backbones know, and blank images."""
    folder, captions = tmp_path_factory.mktemp("data") / "mixed", {}
    for index, (image, shape, caption) in enumerate(shapes.samples(100, seed=4)):
        name = f"{'blank' if index >= 76 else shape}/{index}.png"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (Image.new("RGB", image.size, (index, index, index)) if index >= 76 else image).save(folder / name)
        captions[name] = caption
    folder.with_suffix(".json").write_text(json.dumps(captions))
    return folder


@pytest.mark.parametrize("method", ["auto", "zero-shot", "dssg-pac", "dpc"])
def test_unknown_images_are_kept_out_of_training_and_answered_so(clip, source, mixed, tmp_path, monkeypatch, method):
    # So small a backbone is sure of a class for any image, so the search is told which are the blanks.
    monkeypatch.setattr(dispatch, "find_unknown", lambda *_: torch.arange(100) < 24)
    options = {"model": clip, "classes": SHAPES, "method": method, "captions": mixed.with_suffix(".json")}
    options |= {"source_model": source, **GENTLE, **MASKS} if method == "dpc" else {}
    result = sffda.adapt(mixed, unknown=True, output=tmp_path / "out", **options)
    rejected = [
        [row["file_name"] for row in rows if row["label"] == "unknown"]
        for rows in (result.predictions, sffda.predict(tmp_path / "out", mixed))
    ]
    assert rejected[0] == rejected[1] and sum(name.startswith("blank") for name in rejected[0]) == 24

    scores = sffda.evaluate(tmp_path / "out", mixed)["heads"]["image-only"]
    known, recall = scores["known_accuracy"], scores["unknown_recall"]
    assert scores["harmonic_mean"] == pytest.approx(2 * known * recall / (known + recall), abs=0.01)
    answer = transformers.pipeline("image-classification", model=str(tmp_path / "out"), trust_remote_code=True)
    assert answer(Image.new("RGB", (32, 32), (80, 80, 80)))[0]["label"] == "unknown"

    shutil.copytree(
        mixed,
        tmp_path / "mixed",
        ignore=lambda folder, names: [n for n in names if f"{Path(folder).name}/{n}" in rejected[0]],
    )
    alone = sffda.adapt(tmp_path / "mixed", **options)
    assert known == alone.metrics["heads"]["image-only"]["accuracy"]
    without = alone.model.state_dict()
    torch.testing.assert_close(
        {name: result.model.state_dict()[name] for name in without}, without, atol=1e-3, rtol=1e-2
    )


def test_expected_unknown_images_are_always_set_aside(clip, photos, tmp_path):
    cautious = sffda.adapt(photos, model=clip, unknown=True)
    assert "add --expect-unknown" in " ".join(cautious.run["decided"]["reasons"])
    command("adapt", photos, "--model", clip, "--expect-unknown", "--output", tmp_path)
    rejected = [
        column(rows, "label").count("unknown") for rows in (cautious.predictions, sffda.predict(tmp_path, photos))
    ]
    assert rejected[0] < rejected[1] < len(cautious.predictions)
