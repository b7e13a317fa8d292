import re
import shutil
from math import ceil

import datasets
import pytest
import torch
import transformers

import sffda
from sffda import DSSG, Trainer, TrainingArguments
from sffda.data.augmentation import kept_patches
from sffda.fast.towers import FastEncoder
from sffda.methods.base import Batch
from sffda.training.batches import TrainingBatches
from sffda.training.freezing import trained_weights
from sffda.training.schedule import Schedule
from tests import shapes
from tests.helpers import column, load, pixels, same_weights


def trainer(model, dataset, method=None, **arguments):
    arguments = {"epochs": 1, "head_epochs": 0, "batch_size": 8} | arguments
    return Trainer(model, method or DSSG(anchors="pac"), TrainingArguments(**arguments), train_dataset=dataset)


def first_batch(trainer):
    rows = list(range(0, 40, 5))
    return Batch(trainer.images.load(rows), trainer.captions.batch(rows), torch.tensor(rows))


def reached(loss, model):
    """The parts of the model that the loss sends a gradient to."""
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss, parameters, allow_unused=True, retain_graph=True)
    moved = [name for name, gradient in zip(names, gradients, strict=True) if gradient is not None and gradient.any()]
    return {part for part in ("vision_model", "text_model", "student_head") if any(part in name for name in moved)}


@pytest.mark.parametrize("train", ["tail", "full"])
@pytest.mark.parametrize(("anchors", "parts"), [("live", {"vision_model", "text_model"}), ("pac", {"vision_model"})])
def test_the_teacher_trains_the_text_tower_in_dssg_but_not_in_pac(new_model, dataset, train, anchors, parts):
    run = trainer(new_model(), dataset, DSSG(anchors=anchors), train=train)
    run.method.before_step(0, 5)
    batch = first_batch(run)
    teacher = run.method.teacher(run.model.encode_images(batch.images), run.method.anchors(run.model))
    assert reached(teacher.softmax(dim=1).square().sum(), run.model) == parts


@pytest.mark.parametrize("train", ["tail", "lora"])
def test_patch_dropout_gives_the_trained_blocks_a_share_of_each_images_patches(new_model, dataset, train, few_patches):
    run = trainer(new_model(), dataset, train=train, patch_dropout=0.75)
    vision = run.model.vision
    first = vision.patch_tokens.start
    batches = TrainingBatches(vision, run.images.dataset, run.captions, run.args, False, run.rows)
    batch = next(batches(Schedule(40, 1, run.args), 0))
    assert batch.tokens.shape == (8, first + 4) and (batch.tokens[:, :first] == 0).all()
    assert all(len(set(tokens)) == first + 4 for tokens in batch.tokens.tolist())
    assert len({frozenset(tokens) for tokens in batch.tokens.tolist()}) > 4

    stock = vision.tower(pixel_values=run.images.load(batch.rows.tolist()), output_hidden_states=True)
    hidden = stock.hidden_states[vision.split or 0][torch.arange(8)[:, None], batch.tokens]
    for block in vision.blocks[vision.split :]:
        hidden = block(hidden, None)
    expected = torch.nn.Sequential(*vision.exit)(hidden[:, 0] if first else hidden)
    torch.testing.assert_close(run.method.encode_images(batch), torch.nn.functional.normalize(expected))


def test_patch_dropout_keeps_at_least_49_patches():
    assert [kept_patches(patches, 0.75) for patches in (16, 49, 196, 256)] == [16, 49, 49, 64]


def test_patch_dropout_changes_what_is_learned_and_follows_the_seed(new_model, dataset, few_patches):
    models = [new_model() for _ in range(3)]
    for model, dropout in zip(models, (0.5, 0.5, 0), strict=True):
        trainer(model, dataset, patch_dropout=dropout).train()
    assert same_weights(models[0], models[1]) and not same_weights(models[0], models[2])


def test_each_loss_reaches_its_own_weights(new_model, dataset):
    run = trainer(new_model(), dataset, DSSG(confidence_threshold=0))
    parts = {name: reached(loss, run.model) for name, loss in run.method(first_batch(run)).items()}
    towers = {"vision_model", "text_model"}
    everything = towers | {"student_head"}
    assert parts == {"contrastive": towers, "self_training": everything, "distillation": everything}


HEADS = r"student_head\.(?!batch_norm\.bias)"
TRAINED = {
    "full": rf"vlm\.(vision_model|visual_projection|text_model\.encoder)|{HEADS}",
    "tail": rf"vlm\.(\w+\.encoder\.layers\.[12]|vision_model\.(head|post_layernorm)|visual_projection)|{HEADS}",
}


@pytest.mark.parametrize("train", ["tail", "full"])
def test_just_the_right_weights_move(new_model, dataset, train):
    model, before = new_model(), dict(new_model().named_parameters())
    run = trainer(model, dataset, DSSG(confidence_threshold=0), train=train, learning_rate=1e-2, weight_decay=0.1)
    run.train()
    moved = {name for name, parameter in model.named_parameters() if not torch.equal(parameter, before[name])}
    moved -= {"image_head.weight"}  # which is set to the new prototypes
    assert moved == {name for name in before if re.match(TRAINED[train], name)}


@pytest.mark.parametrize(("epochs", "interval"), [(3, 1), (3, 0.2), (3, 2), (4, 2), (3, 0.7), (1, 5)])
def test_pac_encodes_the_prompts_once_in_each_interval(new_model, dataset, epochs, interval):
    model = new_model()
    run = trainer(model, dataset, DSSG(anchors="pac", calibration_interval=interval), epochs=epochs)
    encode, calls = run.model.encode_texts, []
    run.model.encode_texts = lambda texts: calls.append(texts is run.method.anchors.prompts) or encode(texts)
    run.train()
    assert sum(calls) == ceil(epochs / interval)


def test_after_a_calibration_pac_has_the_teacher_of_dssg(new_model, dataset):
    run = trainer(new_model(), dataset, learning_rate=1e-3)
    run.method.finalize = lambda: None
    run.train()
    live = DSSG()
    live.attach(run.model)
    batch = first_batch(run)
    images = run.model.encode_images(batch.images)

    def teacher(method):
        return method.teacher(images, method.anchors(run.model))

    assert not torch.allclose(teacher(run.method), teacher(live), atol=1e-3)
    run.method.before_step(5, 5)
    torch.testing.assert_close(teacher(run.method), teacher(live))


def test_the_image_only_head_ends_on_fresh_prototypes(new_model, dataset):
    model = new_model()
    trainer(model, dataset, learning_rate=1e-3).train()
    torch.testing.assert_close(model.image_head.weight, model.encode_texts(model.tokenize_prompts()))
    assert not torch.allclose(model.image_head.weight, new_model().image_head.weight, atol=1e-3)


def test_dssg_and_pac_give_different_towers(new_model, dataset):
    models = {anchors: new_model() for anchors in ("live", "pac")}
    for anchors, model in models.items():
        trainer(model, dataset, DSSG(anchors=anchors)).train()
    assert not same_weights(models["live"].vlm.text_model, models["pac"].vlm.text_model)


@pytest.mark.parametrize("anchors", ["live", "pac"])
def test_cached_steps_equal_uncached_ones(new_model, dataset, anchors, monkeypatch):
    runs = [
        trainer(new_model(), dataset, DSSG(anchors=anchors), optimizer="sgd", learning_rate=1e-3, max_steps=3)
        for _ in range(2)
    ]
    runs[0].images.embeddings(), runs[0].captions.embeddings()
    with monkeypatch.context() as patch:  # Only the cache is left to it.
        patch.setattr("sffda.data.loader.decode", None)
        patch.setattr(runs[0].captions, "load", None)
        cached = runs[0].train()
    monkeypatch.setattr(FastEncoder, "has_prefix", False)
    runs[1].method.anchors.prompts = runs[1].model.tokenize_prompts()
    torch.testing.assert_close(cached, runs[1].train(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(runs[0].model.state_dict(), runs[1].model.state_dict())


def test_labels_do_not_reach_the_weights(backbone):
    images, names, captions = map(list, zip(*shapes.samples(24, seed=2, shifted=True), strict=True))
    plain = datasets.Dataset.from_dict({"image": images, "caption": captions})
    versions = plain, plain.add_column("label", names), plain.add_column("label", sorted(names))
    results = [sffda.adapt(data, model=backbone, classes=shapes.SHAPES, method="dssg-pac") for data in versions]
    assert [result.metrics["labelled"] for result in results] == [0, 24, 24]
    assert results[1].metrics["heads"] != results[2].metrics["heads"]
    assert same_weights(results[0].model, results[1].model) and same_weights(results[0].model, results[2].model)


@pytest.mark.parametrize("method", ["dssg", "dssg-pac"])
def test_adaptation_gains_on_a_shifted_domain(backbone, tmp_path, method):
    captions = shapes.write_folder(tmp_path / "photos", 160)
    options = {"method": method, "epochs": 10, "learning_rate": 1e-3}
    heads = sffda.adapt(tmp_path / "photos", captions=captions, model=backbone, **options).metrics["heads"]
    assert heads["image-only"]["accuracy"] >= heads["zero-shot"]["accuracy"] + 5
    assert heads["student"]["accuracy"] >= heads["zero-shot"]["accuracy"] + 5


@pytest.mark.parametrize(("count", "steps"), [(3, 1), (9, 1), (17, 2)])
def test_odd_sizes_train(new_model, dataset, count, steps):
    assert len(trainer(new_model(), dataset.select(range(count)), head_epochs=1).train()) == steps


def test_a_half_precision_checkpoint_and_an_unsure_teacher_give_finite_weights(backbone, dataset, tmp_path):
    transformers.AutoModel.from_pretrained(backbone, dtype=torch.float16).save_pretrained(tmp_path)
    shutil.copytree(backbone, tmp_path, ignore=shutil.ignore_patterns("config.json", "model.*"), dirs_exist_ok=True)
    model = sffda.SffdaForImageClassification.from_backbone(tmp_path, shapes.SHAPES)
    trainer(model, dataset, DSSG(confidence_threshold=1)).train()
    assert all(weight.dtype == torch.float32 and weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(new_model, dataset, precision):
    exact, mixed = (trainer(new_model(), dataset, precision=each).train() for each in ("fp32", precision))
    assert mixed != exact
    torch.testing.assert_close(mixed, exact, atol=0.05, rtol=0.1)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_trains_every_block_of_both_towers_and_leaves_a_plain_model(new_model, dataset, tmp_path, checkpointing):
    model, before = new_model(), new_model().vlm.state_dict()
    trainer(model, dataset, train="lora", lora_rank=2, activation_checkpointing=checkpointing).train()
    changes = {name: weight - before[name] for name, weight in model.vlm.state_dict().items()}
    moved = {name: change for name, change in changes.items() if change.any()}
    assert moved.keys() == {name for name in before if re.search(r"self_attn\.[qv]_proj\.weight", name)}
    assert all(torch.linalg.matrix_rank(change, rtol=1e-2) <= 2 for change in moved.values())
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path)(pixels()).logits, model(pixels()).logits)


def test_merged_adapters_give_the_embeddings_that_were_trained(new_model):
    model, texts = new_model(), ["a red circle", "a cross"]

    def embed():
        return model.encode_images(pixels()), model.encode_texts(model.tokenize(texts))

    with trained_weights(model, TrainingArguments(train="lora")) as weights:
        for weight in weights:
            weight.data.normal_(std=0.1)
        adapted = embed()
    torch.testing.assert_close(embed(), adapted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("train", ["tail", "lora", "full"])
def test_activation_checkpointing_keeps_less_and_changes_nothing(new_model, dataset, train):
    runs, kept = [trainer(new_model(), dataset, train=train, activation_checkpointing=on) for on in (False, True)], []
    for run in runs:
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.numel()) or t, lambda t: t):
            torch.manual_seed(0)
            run.train()
        kept.append(sum(sizes))
    assert same_weights(runs[0].model, runs[1].model) and kept[1] < 0.7 * kept[0]


def test_accumulation_equals_a_larger_batch_unless_the_loss_spans_the_batch(new_model, dataset):
    class Apart(sffda.Method):
        def forward(self, batch):
            images, captions = self.embed(batch)
            return {"distance": (images - captions).square().mean()}

    shapes_of_step = {"batch_size": 16}, {"batch_size": 8, "gradient_accumulation_steps": 2}
    whole, parts = (
        trainer(new_model(), dataset, Apart(), optimizer="sgd", learning_rate=1, **each) for each in shapes_of_step
    )
    torch.testing.assert_close(whole.train(), parts.train(), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(whole.model.state_dict(), parts.model.state_dict())
    whole, parts = (trainer(new_model(), dataset, **each).train() for each in shapes_of_step)
    assert len(parts) == 2 and parts[0]["contrastive"] < whole[0]["contrastive"]  # Each batch has fewer negatives.


def test_a_tracker_gets_the_losses(clip, photos, captions, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = sffda.adapt(
        photos, captions=captions, model=clip, method="dssg-pac", report_to="tensorboard", logging_dir=tmp_path
    )
    events = EventAccumulator(str(tmp_path / "sffda")).Reload().Scalars("contrastive")
    assert [event.value for event in events] == pytest.approx(column(result.metrics["losses"], "contrastive"))
    with pytest.raises(sffda.UserError, match="There is no tracker 'wand'"):
        sffda.adapt(photos, model="no/model", report_to="wand")
