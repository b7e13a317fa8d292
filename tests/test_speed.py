"""The fast paths against plain ones, and the work that a run avoids. Nothing here is timed."""

import os
import shutil
from collections import namedtuple
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

import sffda
from benchmarks.plain import PlainDSSG
from sffda.cli import main
from sffda.data import loader
from sffda.fast import kernels
from sffda.features.cache import FeatureCache
from sffda.features.extraction import image_stream
from sffda.features.shards import DATA_SUFFIX
from sffda.hardware import choose_precision
from sffda.methods.base import Batch
from tests.helpers import column, load_whole, same_weights
from tests.shapes import SHAPES


@pytest.mark.parametrize("anchors", ["live", "pac"])
def test_full_training_has_the_losses_and_gradients_of_the_plain_loop(backbone, new_model, dataset, anchors):
    model, rows = new_model(), list(range(40))
    args = sffda.TrainingArguments(train="full")
    trainer = sffda.Trainer(model, sffda.DSSG(anchors=anchors), args, train_dataset=dataset)
    plain = PlainDSSG(transformers.AutoModel.from_pretrained(backbone), model.tokenize_prompts(), anchors == "pac")
    plain.head[2].weight.data.copy_(model.student_head.linear.weight.data.normal_(std=0.1))
    pixels, ids, progress = trainer.images.load(rows), trainer.captions.load(rows), torch.tensor(0.5)

    trainer.method.train().before_step(0, 1)
    plain.calibrate()
    ours = trainer.method.objective(trainer.method(Batch(pixels, ids, torch.tensor(rows))), 0.5)
    theirs = plain(pixels, ids, progress)
    torch.testing.assert_close(ours, theirs)

    trained = [name for name, parameter in plain.vlm.named_parameters() if parameter.requires_grad]
    gradients = [
        torch.autograd.grad(loss, [*map(vlm.get_parameter, trained), head.weight])
        for loss, vlm, head in ((ours, model.vlm, model.student_head.linear), (theirs, plain.vlm, plain.head[2]))
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_a_step_has_the_update_of_the_plain_optimiser(backbone, new_model, dataset):
    model, rows = new_model(), list(range(32))
    rates = {"learning_rate": 1e-2, "head_learning_rate": 3e-3, "optimizer": "sgd", "gradient_limit": 0}
    args = sffda.TrainingArguments(train="full", augmentation="none", max_steps=1, **rates)
    trainer = sffda.Trainer(model, sffda.DSSG(), args, train_dataset=dataset.select(rows))
    plain = PlainDSSG(transformers.AutoModel.from_pretrained(backbone), model.tokenize_prompts(), pac=False)
    plain.head[2].weight.data.copy_(model.student_head.linear.weight.data)
    optimizer = plain.optimizer()
    optimizer.param_groups[0]["lr"] = 1e-2
    plain(trainer.images.load(rows), trainer.captions.load(rows), torch.tensor(0.0)).backward()
    optimizer.step()
    trainer.train()
    torch.testing.assert_close(model.vlm.state_dict(), plain.vlm.state_dict())
    torch.testing.assert_close(model.student_head.linear.weight, plain.head[2].weight)


def assert_near(ours, theirs, tolerance):
    for first, second in zip(ours, theirs, strict=True):
        assert (first - second).norm() <= tolerance * second.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("rows", [5, 1000])
@pytest.mark.parametrize("activation", ["quick_gelu", "gelu_pytorch_tanh", "gelu", "relu"])
def test_feed_forward_equals_the_stock_module(activation, rows, dtype, tolerance):
    torch.manual_seed(0)
    config = transformers.CLIPTextConfig(hidden_size=32, intermediate_size=64, hidden_act=activation)
    mlp = transformers.models.clip.modeling_clip.CLIPMLP(config)
    inputs, results = torch.randn(2, rows, 32, requires_grad=True), []
    for function in (partial(kernels.feed_forward, mlp), mlp):
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16, cache_enabled=False):
            output = function(inputs).float()
            with torch.no_grad():
                inferred = function(inputs).float()
        results.append([output, inferred, *torch.autograd.grad(output.square().sum(), [inputs, *mlp.parameters()])])
    assert_near(*results, tolerance)


@pytest.mark.parametrize("causal", [False, True])
def test_written_out_attention_equals_the_fused_one(causal):
    parts = torch.randn(3, 2, 2, 6, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()
    outputs = [
        kernels.attention(*parts.bfloat16(), 0.0, causal).float(),
        F.scaled_dot_product_attention(*parts, is_causal=causal),
    ]
    assert_near(*([output, *torch.autograd.grad(output.square().sum(), parts)] for output in outputs), 2e-2)


@pytest.mark.parametrize("anchors", ["live", "pac"])
@pytest.mark.parametrize("split", [None, 1])
def test_a_step_never_reads_from_the_device(new_model, anchors, split):
    """The meta device has no values to read, and refuses host tensors as a GPU does."""
    model, method = new_model().to("meta"), sffda.DSSG(anchors=anchors)
    model.vision, model.text = (encoder.configured(split=split) for encoder in model.encoders)
    method.attach(model)
    method.train().before_step(0, 1)
    images, captions = torch.zeros(3, 3, 32, 32), model.tokenize(["a red circle", "a cross", "a cross"])
    batch = Batch(model.vision.prefix(images), model.text.prefix(captions), torch.arange(3, device="meta"))
    method.objective(method(batch), 0.5).backward()
    assert model.vision.blocks[-1].mlp.fc1.weight.grad.is_meta


def test_a_compiled_run_equals_an_eager_one(new_model, dataset, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    torch._dynamo.reset()
    runs = [sffda.TrainingArguments(train="full", max_steps=2, compile=choice) for choice in (True, None)]
    histories = [sffda.Trainer(new_model(), sffda.DSSG(), args, train_dataset=dataset).train() for args in runs]
    torch.testing.assert_close(*histories, atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("device", "capabilities", "asked", "expected"),
    [
        ("cpu", {"avx512_bf16": True}, "auto", "bf16"),
        ("cpu", {"amx_bf16": True}, "auto", "bf16"),
        ("cpu", {"avx512_f": True}, "auto", "fp32"),
        ("cpu", {"avx512_bf16": True}, "fp32", "fp32"),
        ("mps", {}, "auto", "fp32"),
    ],
)
def test_precision_follows_the_hardware(monkeypatch, device, capabilities, asked, expected):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert choose_precision(torch.device(device), asked) == expected


def test_close_calls_are_settled_in_fp32(new_model, photos):
    model = new_model()
    exact = image_stream(model.vision, sffda.data.sources.load_target(photos).dataset).embeddings()
    logits = model.image_head(exact)[0]
    first, second = logits.topk(2).indices
    model.image_head.bias.data[second] += logits[first] - logits[second] - 1e-4  # The first image is now all but a tie.
    fast, slow = (sffda.predict(model, photos, precision=precision) for precision in ("bf16", "fp32"))
    assert fast[0] == slow[0]
    assert column(fast, "score") != column(slow, "score")


@pytest.fixture
def decoded(monkeypatch):
    """The images that have been decoded."""
    paths, decode = [], loader.decode
    monkeypatch.setattr(loader, "decode", lambda image, *rest: paths.append(image["path"]) or decode(image, *rest))
    return paths


def test_next_months_run_encodes_only_the_new_images(clip, photos, captions, tmp_path, decoded, cache):
    folder, old, new = tmp_path / "photos", tmp_path / "old", tmp_path / "new"
    shutil.copytree(photos, folder, ignore=shutil.ignore_patterns("triangle"))
    sffda.adapt(folder, model=clip, captions=captions, output=old)
    assert len(decoded) == 30

    shutil.copytree(photos / "triangle", folder / "triangle")
    (folder / "circle/000.png").rename(folder / "circle/renamed.png")
    (tmp_path / "new.txt").write_text("\n".join(SHAPES))
    main(map(str, ["adapt", folder, "--config", old / "run.yaml", "--classes", tmp_path / "new.txt", "--output", new]))
    assert len(decoded) == 40 and all("triangle" in path for path in decoded[30:])

    main(["cache", "--clear"])
    assert not list(cache.iterdir())
    fresh = sffda.adapt(folder, model=clip, captions=captions).model
    torch.testing.assert_close(load_whole(new).state_dict(), fresh.state_dict(), atol=1e-3, rtol=1e-3)


def test_the_key_covers_content_weights_and_preprocessing(new_model, photos, tmp_path, decoded):
    model, image = new_model(), shutil.copy(photos / "circle/000.png", tmp_path)
    changes = [
        lambda: None,
        lambda: shutil.copy(photos / "cross/001.png", image),
        lambda: model.vision.blocks[0].mlp.fc1.bias.data.add_(1e-3),
        lambda: setattr(model.image_processor, "image_mean", (0.1, 0.2, 0.3)),
    ]
    for count, change in enumerate(changes, start=1):
        change()
        assert sffda.predict(model, image) == sffda.predict(model, image)
        assert len(decoded) == count


def test_a_damaged_cache_is_recomputed(clip, photos, captions, cache):
    first = sffda.adapt(photos, model=clip, captions=captions, method="dssg-pac")
    for file in cache.glob("*/*/*"):
        file.write_bytes(file.read_bytes()[:50])
    assert same_weights(first.model, sffda.adapt(photos, model=clip, captions=captions, method="dssg-pac").model)


def test_the_cache_drops_old_activations_first_and_embeddings_last(monkeypatch):
    monkeypatch.setenv("SFFDA_CACHE_GB", "0.000005")
    store = FeatureCache()
    new, old, oldest = (digit * 32 for digit in "123")
    entries = [("activations", new, 1000), ("activations", old, 1000), ("embeddings", oldest, 10)]
    for age, (kind, key, size) in enumerate(entries):
        namespace = store.namespace(kind, "f" * 32)
        namespace.put([key], torch.zeros(1, size))
        os.utime(namespace.shards[-1].with_suffix(DATA_SUFFIX), (100 - age,) * 2)
    store.trim()
    assert [key in store.namespace(kind, "f" * 32) for kind, key, _ in entries] == [True, False, True]


def test_a_run_leaves_the_cache_within_its_limit(clip, photos, captions, monkeypatch):
    monkeypatch.setenv("SFFDA_CACHE_GB", "0.00005")
    sffda.adapt(photos, model=clip, captions=captions, method="dssg-pac")
    assert 40_000 < FeatureCache().size() <= 50_000


def test_too_little_disk_is_reported_before_the_work(clip, photos, captions, monkeypatch, decoded):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(sffda.UserError, match="SFFDA_CACHE"):
        sffda.adapt(photos, model=clip, captions=captions)
    assert not decoded


def test_prediction_encodes_no_prompt(new_model, photos, monkeypatch):
    model = new_model()
    monkeypatch.setattr(model.vlm, "text_model", None)
    assert len(sffda.predict(model, photos)) == 40


def test_pixels_equal_the_processors(new_model, photos, dataset):
    model = new_model()
    images = [Image.open(photos / name) for name in dataset["file_name"][:3]]
    expected = model.image_processor(images, return_tensors="pt").pixel_values
    torch.testing.assert_close(image_stream(model.vision, dataset).load(range(3)), expected)
