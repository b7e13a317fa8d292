import random

import pytest
import torch
import torch.nn.functional as F

from sffda.analysis import checks, proof
from sffda.analysis.metrics import score
from sffda.analysis.predictions import Predictions
from sffda.analysis.verdict import judge
from tests.test_solver import CLASSES, domain


def test_scores():
    logits = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.7, 0.3], [0.3, 0.7], [0.5, 0.5]]).log()
    assert score(Predictions.from_logits(logits, "student"), [0, 0, 1, 0, None], ["a", "b"]) == {
        "accuracy": 50.0,
        "mean_class_accuracy": 33.33,
        "calibration_error": 40.0,  # Two images at 0.9 are both right, and two at 0.7 both wrong.
        "class_accuracy": {"a": 66.67, "b": 0.0},
        "class_precision": {"a": 66.67, "b": 0.0},
        "class_f1": {"a": 66.67, "b": 0.0},
    }


def test_captions_that_many_images_share_can_be_good_and_shuffled_ones_are_not():
    images, labels, weight = domain([20] * CLASSES)
    captions = F.normalize(weight, dim=1)[labels]
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    assert checks.good_captions(checks.caption_fit(images, captions)).float().mean() > 0.95
    assert not checks.good_captions(checks.caption_fit(images, captions[order])).any()
    assert not checks.good_captions(checks.caption_fit(images, captions[[0] * len(labels)])).any()

    captions[order[:30]] = captions[order[30:60]]
    wrong = (captions != F.normalize(weight, dim=1)[labels]).any(dim=1)
    kept = checks.good_captions(checks.caption_fit(images, captions))
    assert kept[wrong].float().mean() < 0.3 and kept[~wrong].float().mean() > 0.9


def test_collapse():
    labels = torch.arange(100) % 5
    sound = F.one_hot(labels).float()
    assert checks.collapse(sound, [labels]) is None
    assert checks.collapse(sound, [labels.roll(1), labels]) is None
    assert "uses about 2 of the classes" in checks.collapse(F.one_hot(labels % 2, 5).float(), [labels])
    assert "keeps only 0%" in checks.collapse(sound.roll(1, dims=1), [labels])
    assert "not finite" in checks.collapse(sound / 0, [labels])


def test_the_verdict_needs_enough_distinct_images():
    before, evidence = torch.zeros(30, dtype=torch.long), torch.tensor([[0.1, 0.9]] * 30)
    after, each = before + 1, torch.arange(30)
    assert judge(before, after, evidence, each) == "helped"
    assert judge(after, before, evidence, each) == "hurt"
    assert judge(before, before, evidence, each) == "unchanged"
    assert judge(before, after, evidence, each // 10) == "unclear"
    assert judge(before, after, torch.tensor([[0.45, 0.55]] * 30), each) == "unclear"


def test_a_comparison_with_every_dispute_labelled_is_exact():
    result = proof.compare(list("aaaabbbbbb"), list("bbbbbbbbbb"), dict(enumerate("aabc")))
    assert result == {
        "disagreements": 4,
        "labelled": 4,
        "wins": 2,
        "losses": 1,
        "both_wrong": 1,
        "gain": 10.0,
        "interval": [10.0, 10.0],
    }


def test_disputes_that_the_sample_could_not_reach_widen_the_interval():
    result = proof.compare(list("aaaabbbbbb"), list("bbbbbbbbbb"), {0: "a", 1: "a"}, drawn_from=[0, 1, 9])
    assert result["interval"] == [0.0, 40.0]


@pytest.mark.parametrize("shares", [(0.6, 0.2, 0.2), (0.97, 0.02, 0.01), (0.4, 0.4, 0.2), (0.1, 0.05, 0.85)])
@pytest.mark.parametrize(("disputes", "labelled"), [(1000, 200), (250, 200), (300, 20)])
def test_the_interval_covers_the_true_gain(shares, disputes, labelled):
    rng = random.Random(0)
    truth = rng.choices("abc", shares, k=disputes)
    ours, theirs = ["a"] * disputes + ["c"] * 200, ["b"] * disputes + ["c"] * 200
    gain = round(100 * (truth.count("a") - truth.count("b")) / len(ours), 2)
    samples = ({row: truth[row] for row in rng.sample(range(disputes), labelled)} for _ in range(1000))
    intervals = [proof.compare(ours, theirs, sample)["interval"] for sample in samples]
    assert sum(low <= gain <= high for low, high in intervals) >= 930
    assert max(high - low for low, high in intervals) < 400 / labelled**0.5
