import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import sffda
from sffda import DPC, DpcForImageClassification, Trainer, TrainingArguments, losses
from sffda.classifiers import StockClassifier
from sffda.config.dpc import DPC_TRAINING
from sffda.config.files import packaged
from sffda.config.settings import Settings
from sffda.methods import activation
from sffda.methods.dpc.masking import Fill, LossMixture, choose_patches, read
from tests.helpers import GENTLE, MASKS, ROOT, load, pixels, run, same_weights
from tests.shapes import SHAPES


@pytest.fixture
def joined(new_model, source):
    """The source model has its classes in reverse."""
    return lambda: DpcForImageClassification.join(new_model(), StockClassifier.from_pretrained(source), [3, 2, 1, 0])


def trainer(model, dataset, method, **arguments):
    return Trainer(model, method, TrainingArguments(**DPC_TRAINING | GENTLE | arguments), train_dataset=dataset)


def test_each_branch_sees_its_own_normalisation(joined, new_model, source, photos):
    model, image = joined(), Image.open(photos / "cross/001.png")
    stock = StockClassifier.from_pretrained(source)
    theirs = stock.classifier(**stock.image_processor(image, return_tensors="pt")).logits.flip(1)
    inputs = model.image_processor(image, return_tensors="pt")
    expected = (theirs.softmax(dim=1) + new_model()(**inputs).logits.softmax(dim=1)) / 2
    torch.testing.assert_close(model(**inputs).logits.exp(), expected)


def test_diversity_is_the_kl_to_uniform():
    logits = torch.tensor([[0.9, 0.1], [0.7, 0.3]]).log()  # The mean is (0.8, 0.2).
    assert losses.diversity_loss(logits, logits.exp().mean(dim=0)).item() == pytest.approx(0.19274, abs=1e-5)


def test_with_the_sets_marginal_a_batch_is_pushed_toward_the_sets_rare_class():
    logits = torch.zeros(2, 2, requires_grad=True)  # The batch itself is even.
    loss = losses.diversity_loss(logits, torch.tensor([0.8, 0.2]))
    loss.backward()
    assert loss.item() == pytest.approx(0.19274, abs=1e-5)
    torch.testing.assert_close(logits.grad, torch.tensor([[1.0, -1], [1, -1]]) * torch.tensor(4.0).log() / 8)


def test_the_marginal_starts_as_the_sets_and_follows_the_batches(joined, dataset):
    run = trainer(model := joined(), dataset, method := DPC(), precision="fp32")
    method.before_epoch(0, run._embed)
    start = model(run.images.load(range(40))).logits.exp().mean(dim=0)
    torch.testing.assert_close(method.marginal, start)
    method._track_marginal(torch.zeros(10, 4))  # a quarter of ten images a class
    torch.testing.assert_close(method.marginal, 0.75 * start + 0.25 / 4)


def test_masks_cover_the_least_active_patches_of_trusted_images_and_the_most_active_of_others():
    maps = torch.randperm(196, generator=torch.Generator().manual_seed(0)).view(1, 14, 14).expand(2, -1, -1) / 195
    trusted, doubted = choose_patches(maps, torch.tensor([True, False]), 0.15)
    assert torch.equal(trusted, maps[0] < 28.5 / 195) and torch.equal(doubted, maps[0] > 166.5 / 195)  # 29 of 196

    filled = Fill(224, 8)(torch.full((1, 3, 224, 224), 9.0), trusted[None], torch.eye(8))
    assert torch.equal((filled != 9).all(dim=1)[0], trusted.repeat_interleave(16, 0).repeat_interleave(16, 1))


def test_the_mixture_trusts_low_losses():
    generator, mixture = torch.Generator().manual_seed(0), LossMixture()
    mixture.fit(torch.cat([0.05 * torch.rand(80, generator=generator), 0.5 + torch.rand(20, generator=generator)]))
    assert mixture.components[:2].flatten().tolist() == pytest.approx([0.8, 0.2, 0.025, 1], abs=0.06)
    assert (mixture(torch.tensor([0, 0.04, 0.5, 50])) > 0.8).tolist() == [True, True, False, False]
    assert mixture(torch.tensor([50])) > 0  # so that a threshold of 0 trusts every image
    mixture.fit(torch.zeros(5))
    assert mixture(torch.zeros(1)).isfinite().all()


def test_grad_cam_finds_the_patch_that_decides_behind_a_layer_norm():
    """There each token's signed products with its gradient sum to zero."""
    hidden = torch.randn(1, 9, 32, generator=torch.Generator().manual_seed(0)).requires_grad_()
    attention = torch.tensor([1.0, 1, 1, 1, 1, 50, 1, 1, 1])
    logits = (attention @ F.layer_norm(hidden, [32]))[:, :2]
    heat = activation.grad_cam(hidden, logits, torch.tensor([0])).flatten()
    assert heat[5] == 1 and heat[attention == 1].max() < 0.1


def test_grad_cam_by_hand():
    hidden = torch.tensor([[[9.0, 9], [1, 0], [3, 1], [0, 2], [2, 1]]], requires_grad=True)  # a class token, 4 patches
    logits = hidden[:, 1:].sum(dim=1) @ torch.tensor([[1.0, 0], [-1, 0]])
    heat = activation.grad_cam(hidden, logits, torch.tensor([0]))  # The gradient is (1, -1) at every patch.
    torch.testing.assert_close(heat, torch.tensor([[[1, 3], [0, 2]]]) / 3)


def test_a_reading_equals_the_plain_computation(joined):
    model, images = joined(), pixels()
    reading = read(model, images, images, model.prototypes)
    labels = model(images).logits.argmax(dim=1)
    output = model.source(pixel_values=model.source_encoder.renormalise(images), output_hidden_states=True)
    branches = output.logits.flip(1), model.image_head(model.encode_images(images))
    expected = sum(F.cross_entropy(logits, labels, reduction="none") for logits in branches) / 2
    torch.testing.assert_close((reading.labels, reading.losses), (labels, expected))

    cam = activation.grad_cam(output.hidden_states[-2], output.logits.flip(1), labels)
    encoder = model.vision.tower
    if is_siglip := hasattr(encoder, "head"):
        tokens = encoder(pixel_values=images).last_hidden_state
        patches = encoder.head(tokens.flatten(0, 1)[:, None]).view(3, 16, -1)
    else:
        block = copy.deepcopy(encoder.encoder.layers[-1])
        block.self_attn.q_proj = block.self_attn.k_proj = block.self_attn.v_proj
        hidden = encoder(pixel_values=images, output_hidden_states=True).hidden_states[-2]
        tokens = block.self_attn(block.layer_norm1(hidden))[0][:, 1:]
        patches = model.vlm.visual_projection(encoder.post_layernorm(tokens))
    cosines = F.cosine_similarity(patches, model.prototypes[labels, None], dim=2).view(3, 4, 4)
    cosines = cosines if is_siglip else activation.scaled(cosines)
    torch.testing.assert_close(reading.activation, activation.scaled((cam + cosines) / 2), atol=1e-4, rtol=0)


@pytest.mark.parametrize("train", ["tail", "lora", "full"])
def test_context_fill_and_source_learn_and_the_backbone_does_not(joined, dataset, train):
    model, method = joined(), DPC(**MASKS)
    run = trainer(model, dataset, method, train=train, weight_decay=0, head_learning_rate=1e-2)
    before = {name: weight.clone() for name, weight in method.named_parameters() if not name.startswith("model.")}
    run.train()
    assert len(before) == 6 and not any(torch.equal(method.get_parameter(name), each) for name, each in before.items())
    assert same_weights(model.vlm, joined().vlm) and not same_weights(model.source, joined().source)
    torch.testing.assert_close(model.image_head.weight, method.context(model))


def test_a_step_moves_no_tensor_of_the_source_model_far_for_its_size(joined, dataset):
    def largest_move(limit):
        model, start = joined(), dict(joined().source.base_model.named_parameters())
        arguments = {"max_steps": 1, "learning_rate": 1e-2, "weight_decay": 0, "gradient_limit": limit}
        trainer(model, dataset, DPC(**MASKS), **arguments).train()
        moved = model.source.base_model.named_parameters()
        return max(((each - start[name]).norm() / start[name].norm().clamp(min=1)).item() for name, each in moved)

    bound = 1e-2 * 1.9 * 0.01  # Nesterov's first step is 1.9 gradients.
    assert largest_move(0.01) == pytest.approx(bound, rel=1e-2) and largest_move(0) > 2 * bound


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"source": 2, "first": 1, "last": 2, "text": 1}),
        ({"mask_share": 0}, {"source": 1, "last": 1, "text": 1}),
        ({"masked_branches": "source"}, {"source": 2, "last": 2, "text": 1}),
        ({"branches": "source"}, {"source": 2}),
        ({"branches": "vision-language"}, {"first": 1, "last": 2, "text": 1}),
    ],
)
def test_a_step_makes_one_clean_pass_and_one_masked(joined, dataset, options, expected):
    """The backbone's clean pass comes from the cache, but for its last block."""
    model, method, passes = joined(), DPC(**MASKS | options), Counter()
    run = trainer(model, dataset, method, epochs=2)
    run.images.embeddings()
    parts = {"first": model.vision.blocks[0], "last": model.vision.blocks[-1], "text": model.text.blocks[0]}
    watched = {name: block.layer_norm2 for name, block in parts.items()} | {"source": model.source_encoder.blocks[0]}
    for name, module in watched.items():
        module.register_forward_hook(lambda *_, name=name: passes.update([name] * method.training))
    steps = len(run.train())
    assert {name: count / steps for name, count in passes.items()} == expected


def test_the_recipe_saves_a_model_that_runs_without_us(clip, source, photos, tmp_path):
    rates = "--head-learning-rate", 1e-4, "--learning-rate", 1e-5
    line = photos, "--source-model", source, "--model", clip, "--output", tmp_path, "--mask-share", 0.15, *rates
    printed = run("-m", "accelerate.commands.launch", "--num_processes=1", ROOT / "recipes/dpc.py", *line).stdout
    assert all(
        head in printed for head in ("zero-shot", "source-model", "source-branch", "vision-language", "image-only")
    )
    assert not [
        file.name for file in tmp_path.iterdir() if file.name != "run.yaml" and bytes(source) in file.read_bytes()
    ]

    from tests.test_layout import WITHOUT_US

    label, score = run("-c", WITHOUT_US, tmp_path, photos / "cross/001.png").stdout.split()
    (expected,) = sffda.predict(tmp_path, photos / "cross/001.png")
    assert (label, float(score)) == (expected["label"], pytest.approx(expected["score"], abs=1e-3))
    assert isinstance(load(tmp_path), DpcForImageClassification)
    assert sffda.export(tmp_path, format="onnx", output=tmp_path / "onnx")["agreement"] == 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": [*SHAPES[:3], "star"]}, "The source model lacks 'star', and also has 'triangle'"),
        ({"classes": SHAPES[:3]}, "also has 'triangle'"),
        ({"source_model": None}, "go together"),
        ({"method": "dssg"}, "go together"),
        ({"branches": "source", "masked_branches": "vision-language"}, "--branches leaves that branch out"),
        ({"masked_branches": "source"}, "no masks without --mask-share"),
        ({"trust_threshold": 0.9}, "no masks without --mask-share"),
        ({"patch_dropout": 0.5}, "dpc takes no --patch-dropout"),
        ({"contrastive_weight": 1}, "dpc takes no --contrastive-weight"),
    ],
)
def test_a_mismatch_is_explained(source, photos, options, message):
    with pytest.raises(sffda.UserError, match=message):
        sffda.adapt(photos, **{"method": "dpc", "source_model": source, "model": "no/model"} | options)


def test_every_option_of_dpc_has_an_effect(joined, dataset):
    def trained(**options):
        trainer(model := joined(), dataset, DPC(**MASKS | options), head_learning_rate=1e-3).train()
        return model

    changes = {"branches": "source", "vision_language_weight": 0.1, "diversity_weight": 0, "trust_threshold": 0}
    plain, changes = trained(), changes | {"mask_share": 0.5, "context_tokens": 2, "masked_branches": "source"}
    assert changes.keys() == DPC.Config.model_fields.keys()
    assert [name for name, value in changes.items() if same_weights(plain, trained(**{name: value}))] == []


def test_clips_context_learns_as_plain_weights_and_siglips_by_its_size(joined):
    model, method = joined(), DPC()
    method.attach(model)
    assert (method.context.unit == 1) == (model.config.vlm_config.model_type == "clip")


def test_only_the_papers_configs_mask():
    def mask_share(config=None):
        return Settings.gather({"data": ".", "method": "dpc", "source_model": "."}, config).as_dict()["mask_share"]

    masked = [name for name in packaged() if "dpc" in name and mask_share(name)]
    unmasked = {"ablations/dpc-both", "ablations/dpc-source", "ablations/dpc-vision-language"}
    assert mask_share() == 0 and set(masked) == {name for name in packaged() if "dpc" in name} - unmasked
