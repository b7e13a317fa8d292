"""What holds for every training method, and the equations of DSSG's variants."""

import json
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
import yaml

import sffda
from sffda import DSSG, Trainer, TrainingArguments
from sffda.config.methods import METHODS
from tests import tiny
from tests.helpers import MASKS, column, command, load, pixels, run, same_weights
from tests.shapes import SHAPES
from tests.test_training import first_batch, reached, trainer


@pytest.mark.parametrize("train", ["tail", "lora", "full"])
def test_each_method_trains_reloads_and_differs_from_every_other(clip, source, photos, captions, tmp_path, train):
    """Three epochs of five steps are three calibrations."""
    options = {"model": clip, "captions": captions, "train": train, "epochs": 3, "batch_size": 8, "head_epochs": 2}
    logits = {"zero-shot": sffda.SffdaForImageClassification.from_backbone(clip, SHAPES)(pixels()).logits}
    for name in METHODS:
        own = (
            {"source_model": source, "classes": SHAPES, "learning_rate": 1e-5, "head_learning_rate": 1e-4, **MASKS}
            if name == "dpc"
            else {}
        )
        result = sffda.adapt(photos, method=name, output=tmp_path / name, **options, **own)
        logits[name], loaded = result.model(pixels()).logits, load(tmp_path / name)
        assert len(result.metrics["losses"]) == 15 and torch.equal(loaded(pixels()).logits, logits[name])
        if loaded.has_student:
            inputs = pixels(), loaded.tokenize(["a red circle", "a cross", "a"])
            assert torch.equal(loaded(*inputs).logits, result.model(*inputs).logits)
    assert [pair for pair in combinations(logits, 2) if torch.equal(*map(logits.get, pair))] == []


def attached(model, **options):
    method = DSSG(**options)
    method.attach(model)
    return method


@pytest.fixture
def flat(clip):
    """A model whose first two prototypes are (1, 0) and (0, 1), and whose prompts now encode to (0, 1) and (0, 1)."""
    model = sffda.SffdaForImageClassification.from_backbone(clip, SHAPES[:2])
    model.prototypes.copy_(torch.eye(2, 32))
    model.encode_texts = lambda prompts: torch.eye(2, 32)[[1, 1]]
    return model


def test_momentum_is_equation_19(flat):
    method = attached(flat, anchors="momentum", prototype_momentum=0.75)
    method.before_step(0, 5)
    torch.testing.assert_close(method.anchors(flat)[:, :2], torch.tensor([[0.9487, 0.3162], [0, 1]]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "after"), [("residual-interval", [0.0, 1.0]), ("residual-cross", [0.6, 0.8])])
def test_residuals_are_equation_20(flat, kind, after):
    method = attached(flat, anchors=kind)
    method.before_step(0, 5)
    method.anchors.residual.data[0, 0] = 0.75
    method.before_step(4, 5)
    assert method.anchors(flat)[0, :2].tolist() == pytest.approx([0.6, 0.8])
    method.before_step(5, 5)
    assert method.anchors(flat)[0, :2].tolist() == pytest.approx(after)


def test_drift_is_equations_17_and_18(flat):
    method = attached(flat, anchors="pac", track_drift=True)
    flat.vlm.logit_scale.data.fill_(0)
    method._observe_drift(torch.eye(1, 32))  # The fresh teacher says (1/2, 1/2), and the stale one (e, 1) / (e + 1).
    assert {name: float(value) for name, value in method.observed.items()} == pytest.approx(
        {"staleness": 0.5, "teacher_kl": 0.12011}, abs=1e-5
    )


def test_staleness_starts_from_zero_at_each_calibration(clip, photos, captions):
    options = {"model": clip, "captions": captions, "method": "dssg-pac", "batch_size": 8, "epochs": 3}
    tracked, plain = (sffda.adapt(photos, track_drift=on, **options) for on in (True, False))
    curves = tracked.metrics["curves"]
    assert [step for step, value in enumerate(curves["staleness"]) if value < 1e-12] == [0, 5, 10]
    assert len(curves["teacher_kl"]) == 15 and same_weights(tracked.model, plain.model)
    assert curves["pseudo_label_accuracy"][0] == pytest.approx(plain.metrics["heads"]["zero-shot"]["accuracy"], abs=8)


@pytest.mark.parametrize("anchors", ["detached", "learned", "momentum", "residual-cross"])
def test_these_teachers_do_not_train_the_text_tower(new_model, dataset, anchors):
    run = trainer(new_model(), dataset, DSSG(anchors=anchors))
    batch = first_batch(run)
    teacher = run.method.teacher(run.model.encode_images(batch.images), run.method.anchors(run.model))
    assert reached(teacher.softmax(dim=1).square().sum(), run.model) == {"vision_model"}


@pytest.mark.parametrize("train", ["tail", "lora", "full"])
def test_learned_context_acts_as_the_words_that_it_replaces(new_model, dataset, train):
    model = new_model()
    run = trainer(model, dataset, DSSG(anchors="prompted"), train=train)
    words, context = model.text.tower.embeddings.token_embedding.weight, run.method.anchors.context
    before, after = (
        words[model.tokenizer.convert_tokens_to_ids(text.split())] for text in ("an image of a", "a photo of a")
    )
    context.shift.data = (after - before).detach() / context.unit
    torch.testing.assert_close(context(run.model), new_model(template="a photo of a {}").prototypes)
    context.shift.data.zero_()
    run.train()
    assert context.shift.abs().amax(dim=1).all()
    torch.testing.assert_close(model.image_head.weight, context(model))


def test_the_baseline_keeps_the_backbones_class_embeddings(backbone, new_model, photos, captions):
    result = sffda.adapt(photos, model=backbone, captions=captions, method="imcap-sfda")
    assert torch.equal(result.model.image_head.weight, new_model().prototypes)
    assert not any(column(result.metrics["losses"], "distillation"))
    with pytest.raises(sffda.UserError, match="imcap-sfda takes no --distillation-weight"):
        sffda.adapt(photos, method="imcap-sfda", distillation_weight=1)


def test_static_cmkd_sends_no_gradient_through_the_anchors(new_model, dataset):
    for teacher, reaches in (("dynamic", True), ("static", False)):
        run = trainer(new_model(), dataset, DSSG(caption_stream=False, distillation_teacher=teacher))
        batch = sffda.methods.base.Batch(pixels(8), None, torch.arange(8))
        assert ("text_model" in reached(run.method(batch)["distillation"], run.model)) == reaches


def test_a_caption_free_student_answers_every_image(clip, photos, tmp_path):
    result = sffda.adapt(photos, model=clip, config="ablations/anchor-stream", output=tmp_path)
    assert "contrastive" not in result.metrics["losses"][0]
    again = sffda.predict(tmp_path, photos)
    assert set(column(again, "head")) == {"student"} and column(again, "label") == column(result.predictions, "label")


@pytest.mark.parametrize("method", ["dssg-pac", "pac-momentum"])
def test_the_best_epoch_is_reported_and_changes_nothing(clip, photos, captions, method):
    options = {"model": clip, "captions": captions, "method": method, "calibration_interval": 2, "head_epochs": 0}
    watched, plain = (
        sffda.adapt(photos, batch_size=8, epochs=3, evaluate_every=every, **options) for every in (1, None)
    )
    assert same_weights(watched.model, plain.model) and "best_epoch_oracle" not in plain.metrics
    accuracies = [epoch["image-only"]["accuracy"] for epoch in watched.metrics["epochs"]]
    assert len(accuracies) == 3 and accuracies[-1] == plain.metrics["heads"]["image-only"]["accuracy"]
    assert watched.metrics["best_epoch_oracle"]["image-only"]["accuracy"] == max(accuracies)


OWN_METHOD = '''
import sffda
from sffda import losses


class Pull(sffda.Method):
    class Config(sffda.Options):
        warmth: float = 0.07
        """The contrastive temperature."""

    def forward(self, batch):
        return {"pull": losses.contrastive_loss(*self.embed(batch), self.config.warmth)}
'''


def test_a_method_in_a_file_runs_with_its_own_flags(clip, photos, captions, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(OWN_METHOD)
    line = "adapt", photos, "--captions", captions, "--model", clip, "--method", "mine.py:Pull"
    command(*line, "--output", "plain")
    command(*line, "--output", "warm", "--warmth", 0.5)
    command("adapt", "--config", "warm/run.yaml", "--method", "mine.py:Pull", "--output", "again")
    assert same_weights(load("warm"), load("again")) and not same_weights(load("warm"), load("plain"))
    assert yaml.safe_load((tmp_path / "warm/run.yaml").read_text())["decided"]["method"] == "Pull"
    assert list(json.loads((tmp_path / "warm/metrics.json").read_text())["losses"][0]) == ["pull"]
    with pytest.raises(SystemExit, match=r"has no subclass of sffda\.Method named 'Push'"):
        command("adapt", photos, "--method", "mine.py:Push")

    (tmp_path / "mine.py").unlink()
    assert str(tmp_path) not in (tmp_path / "warm/README.md").read_text()
    assert run("-m", "sffda", "predict", "warm", photos).stdout.count("\n") == 41


@pytest.mark.parametrize("name", ["RN50", "RN101"])
def test_a_resnet_of_the_true_shape_gives_open_clips_embeddings(name, tmp_path):
    import open_clip

    theirs = tiny.write_open_clip(tmp_path, open_clip.get_model_config(f"{name}-quickgelu"))
    ours = sffda.SffdaForImageClassification.from_backbone(tmp_path, SHAPES)
    images, ids = torch.randn(2, 3, 224, 224), open_clip.tokenize(["a photo of a cat", "a dog"])
    with torch.no_grad():
        torch.testing.assert_close(
            ours.encode_images(images), F.normalize(theirs.encode_image(images)), atol=1e-5, rtol=0
        )
        torch.testing.assert_close(ours.encode_texts(ids), F.normalize(theirs.encode_text(ids)), atol=1e-5, rtol=0)
    assert ours.temperature.item() == pytest.approx(0.07)
    (tmp_path / "open_clip_model.safetensors").unlink()


@pytest.mark.parametrize("train", ["tail", "lora", "full"])
def test_a_resnet_trains_with_fixed_statistics_and_reloads(dataset, tmp_path, train):
    theirs = tiny.write_open_clip(tmp_path / "rn").visual
    model, images = sffda.SffdaForImageClassification.from_backbone(tmp_path / "rn", SHAPES), torch.randn(2, 3, 64, 64)
    gradients = [
        torch.autograd.grad(embeddings.sin().sum(), list(visual.parameters()))
        for embeddings, visual in (
            (model.encode_images(images), model.vlm.visual),
            (F.normalize(theirs(images)), theirs),
        )
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)

    Trainer(model, DSSG(), TrainingArguments(train=train, epochs=2, learning_rate=1e-3), train_dataset=dataset).train()
    assert not same_weights(model.vlm.visual, theirs)
    assert all(map(torch.equal, model.vlm.visual.buffers(), theirs.buffers(), strict=True))
    model.save_pretrained(tmp_path / "out")
    assert torch.equal(load(tmp_path / "out")(images).logits, model(images).logits)
