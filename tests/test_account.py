"""What a run says of itself without labels."""

import json
import shutil

import pytest
import torch

import sffda
from sffda.evaluation.account import account_of, is_good, next_step
from sffda.evaluation.verdict import judge
from sffda.solvers.solve import solve
from tests import tiny
from tests.helpers import column
from tests.shapes import SHAPES
from tests.test_solver import CLASSES, domain, problem_of


@pytest.fixture(scope="module")
def solved():
    images, truth, weight = domain([100] * CLASSES)
    problem = problem_of(images, images @ weight.T)
    return problem, solve(problem), truth


def test_the_verdict_tells_better_answers_from_worse_ones(solved):
    problem, solution, truth = solved
    assert judge(solution.labels, problem, solution) == "helped"
    assert judge((truth + 1) % CLASSES, problem, solution) == "hurt"
    assert judge(problem.zero_shot.argmax(dim=1), problem, solution) == "unchanged"


def test_copies_of_a_few_images_prove_nothing():
    images, truth, weight = domain([2] * CLASSES)
    problem = problem_of(images.repeat(50, 1), (images @ weight.T).repeat(50, 1))
    assert judge(truth.repeat(50), problem, solve(problem)) == "unclear"


def test_empty_and_mixed_up_classes_are_named(solved):
    _, solution, truth = solved
    labels = torch.where(truth == 7, 6, truth)
    labels[:100:2] = 1
    account = account_of(labels, "unclear", solution, "abcdefgh", [""] * len(truth))
    assert account["empty_classes"] == ["h"] and account["mixed_up_classes"] == [["a", "b"]]
    assert account["estimated_accuracy"]["value"] == pytest.approx(100 * (labels == truth).float().mean(), abs=5)


@pytest.mark.parametrize(
    ("changes", "advice", "good"),
    [
        ({}, "Use it.", True),
        ({"estimated_accuracy": {"value": 45}}, "Label 20 images", False),
        ({"mixed_up_classes": [["a", "b"]]}, "reword them or label", True),
        ({"empty_classes": ["a"]}, "--class-prior", True),
    ],
)
def test_the_next_step_follows_the_account(changes, advice, good):
    account = {"verdict": "helped", "estimated_accuracy": {"value": 95}, "mixed_up_classes": [], "empty_classes": []}
    assert advice in next_step(account | changes, 10, has_prior=False)
    assert is_good(account | changes) == good


def test_the_account_is_in_the_summary_the_card_and_the_metrics_and_needs_no_label(clip, photos, tmp_path):
    result = sffda.adapt(photos, model=clip, output=tmp_path / "out")
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    stated = "Estimated accuracy: {value:.0f}%".format(**metrics["estimated_accuracy"])
    for text in (result.summary(), (tmp_path / "out/README.md").read_text()):
        assert stated in text and metrics["next_step"] in text
    scores = column(result.predictions, "score")
    assert metrics["estimated_accuracy"]["value"] == pytest.approx(100 * sum(scores) / len(scores), abs=1)

    (tmp_path / "flat").mkdir()
    for file in photos.glob("*/*"):
        shutil.copy(file, tmp_path / "flat" / f"{file.parent.name}-{file.name}")
    unlabelled = sffda.adapt(tmp_path / "flat", model=clip, classes=SHAPES)
    assert unlabelled.metrics["estimated_accuracy"] == metrics["estimated_accuracy"]


def test_hurt_keeps_zero_shot(clip, photos, monkeypatch):
    monkeypatch.setattr("sffda.run.default_method.judge", lambda *_: "hurt")
    result = sffda.adapt(photos, model=clip)
    zero_shot = column(sffda.predict(clip, photos), "label")
    assert column(result.predictions, "label") == column(sffda.predict(result.model, photos), "label") == zero_shot
    assert "zero-shot's answers are kept" in result.summary()


def test_a_second_model_informs_the_solver_and_is_not_saved(clip, photos, tmp_path):
    second = tiny.write_dinov2(tmp_path / "dino")
    alone = sffda.adapt(photos, model=clip, second_model="none")
    joined = sffda.adapt(photos, model=clip, second_model=second, output=tmp_path / "out")
    assert [result.run["decided"]["views"] for result in (alone, joined)] == [["backbone"], ["backbone", "second"]]
    assert column(alone.predictions, "score") != column(joined.predictions, "score")
    shutil.rmtree(second)
    assert len(sffda.predict(tmp_path / "out", photos)) == 40
    with pytest.raises(sffda.UserError, match="dino"):
        sffda.adapt(photos, model=clip, second_model=second)


@pytest.mark.parametrize("reads_captions", [True, False])
def test_a_trained_model_is_judged_with_the_captions_that_it_read(clip, photos, captions, monkeypatch, reads_captions):
    problems = []
    monkeypatch.setattr("sffda.run.fitting.solve", lambda problem: problems.append(problem) or solve(problem))
    sffda.adapt(photos, model=clip, captions=captions, method="dssg-pac", caption_stream=reads_captions)
    assert [problem.captions is not None for problem in problems] == [reads_captions]
