import pytest
import torch

from sffda import DSSG, SffdaForImageClassification, Trainer, TrainingArguments
from sffda.api.source_model import FINE_TUNING
from sffda.config.dpc import DPC_TRAINING
from sffda.config.settings import Settings
from sffda.training.optimization import Optimization
from sffda.training.schedule import Schedule
from tests.shapes import SHAPES


@pytest.mark.parametrize(
    ("images", "steps", "rate"),
    [(20, 180, 7e-5), (300, 180, 7e-5), (498, 180, 7e-5), (2817, 352, 7e-5), (30_000, 937, 6.3e-5)],
)
def test_the_short_schedule_follows_the_size_of_the_set(images, steps, rate):
    args = TrainingArguments(train="full").resolved(images, 31, "clip")
    assert (Schedule(images, args.epochs, args).steps, args.learning_rate) == (steps, rate)


@pytest.mark.parametrize(
    ("arguments", "images", "classes", "rate"),
    [
        ({"train": "full"}, 498, 31, 3e-2),
        ({"train": "full"}, 600, 6, 3e-2),
        ({"train": "full"}, 2817, 31, 1.5e-2),
        ({"train": "full", "epochs": 120}, 498, 31, 3e-3),
        ({"train": "full"}, 30_000, 31, 5.8e-3),
        ({"train": "full"}, 30_000, 62, 1.2e-2),
        ({"train": "full"}, 30_000, 345, 3e-2),
        ({"train": "full", "head_learning_rate": 0.1}, 2817, 31, 0.1),
        ({"train": "tail"}, 2817, 31, 3e-2),
    ],
)
def test_a_long_run_of_full_slows_the_heads_unless_it_has_many_classes(arguments, images, classes, rate):
    assert TrainingArguments(**arguments).resolved(images, classes, "clip").head_learning_rate == rate


@pytest.mark.parametrize(("images", "epochs", "rate"), [(40, 6, 1e-4), (498, 6, 1e-4), (2817, 4, 5e-5)])
def test_the_tail_takes_half_as_many_steps_and_at_most_six_epochs(images, epochs, rate):
    args = TrainingArguments().resolved(images, 31, "clip")
    assert (args.epochs, args.learning_rate) == (epochs, rate)


@pytest.mark.parametrize(("images", "epochs"), [(40, 10), (498, 6), (2817, 1)])
def test_dpc_takes_the_epochs_that_reach_its_steps(images, epochs):
    assert TrainingArguments(**DPC_TRAINING).resolved(images, 31, "clip").epochs == epochs
    assert TrainingArguments(**DPC_TRAINING, epochs=3).resolved(images, 31, "clip").epochs == 3


@pytest.mark.parametrize(("images", "epochs", "rate"), [(498, 120, 7.1e-6), (2817, 40, 7e-6)])
def test_more_epochs_lower_the_rate_in_proportion(images, epochs, rate):
    assert TrainingArguments(train="full", epochs=epochs).resolved(images, 31, "clip").learning_rate == rate


@pytest.mark.parametrize(
    ("model_type", "given", "expected"),
    [
        ("clip", None, ("sgd", 7e-5, 0.3)),
        ("clip", "adamw", ("adamw", 1e-5, 0)),
        ("siglip", None, ("adamw", 1e-5, 0)),
        ("siglip", "sgd", ("sgd", 7e-5, 0.3)),
    ],
)
def test_the_backbone_picks_the_optimiser_and_that_its_rate_and_clipping(model_type, given, expected):
    args = TrainingArguments(train="full", optimizer=given).resolved(498, 31, model_type)
    assert (args.optimizer, args.learning_rate, args.gradient_limit) == expected


@pytest.mark.parametrize("settings", [DPC_TRAINING, FINE_TUNING])
def test_a_source_model_keeps_the_optimiser_that_its_rate_is_for(settings):
    assert TrainingArguments(**settings).resolved(498, 31, "siglip").optimizer == "sgd"


@pytest.mark.parametrize(("classes", "epochs", "rate"), [(6, 5, 2.9e-5), (31, 11, 6.9e-5), (1000, 11, 6.9e-5)])
def test_few_classes_get_fewer_and_smaller_steps(classes, epochs, rate):
    args = TrainingArguments(train="full").resolved(600, classes, "clip")
    assert (args.epochs, args.learning_rate) == (epochs, rate)


def test_fewer_epochs_or_steps_do_not_raise_the_rate():
    def rate(**arguments):
        return TrainingArguments(train="full", **arguments).resolved(2817, 31, "clip").learning_rate

    assert (rate(epochs=1), rate(epochs=8, max_steps=5), rate(epochs=8, optimizer="adamw")) == (7e-5, 3.5e-5, 5e-6)


def test_a_papers_config_keeps_the_papers_schedule():
    args = Settings.gather({"data": "."}, "office-31/dslr-vitb16").training.resolved(498, 31, "clip")
    assert (args.epochs, args.learning_rate, args.head_learning_rate) == (120, 3e-6, 3e-3)
    assert (args.optimizer, args.rate_decay, args.patch_dropout, args.gradient_limit) == ("sgd", "inverse", 0, 0)


def test_the_schedule_counts_only_the_images_that_train(new_model, dataset):
    captions = [text if row < 32 else None for row, text in enumerate(dataset["caption"][:] * 2)]
    some = dataset.select([*range(40)] * 2).remove_columns("caption").add_column("caption", captions)
    assert Trainer(new_model(), DSSG(), TrainingArguments(train="full"), train_dataset=some).args.epochs == 65


@pytest.mark.parametrize(("decay", "expected"), [("inverse", [1, 0.5946, 0.5030]), ("cosine", [1, 0.75, 0.5])])
def test_rates_decay(new_model, decay, expected):
    method = DSSG()
    method.attach(new_model())
    optimization = Optimization(
        method, [], TrainingArguments(head_learning_rate=1, rate_decay=decay).resolved(40, 31, "clip")
    )
    rates = []
    for step in (0, 3333, 5000):
        optimization.set_rates(step, 10_000)
        rates.append(optimization.optimizers[0].param_groups[0]["lr"])
    torch.testing.assert_close(rates, expected, atol=1e-4, rtol=0, check_dtype=False)


def test_by_default_one_large_gradient_cannot_move_a_clips_patch_embedding_far(clip, dataset):
    def move(**arguments):
        model = SffdaForImageClassification.from_backbone(clip, SHAPES)
        weight = model.vlm.vision_model.embeddings.patch_embedding.weight
        start = weight.detach().clone()
        weight.register_hook(lambda gradient: 1e6 * gradient)
        args = TrainingArguments(train="full", max_steps=1, learning_rate=1e-3, **arguments)
        Trainer(model, DSSG(), args, train_dataset=dataset).train()
        return (weight - start).norm() / start.norm().clamp(min=1)

    assert move() < 1e-3 < 0.1 < move(gradient_limit=0)
