"""The exports that are fitted to images: int8 and small."""

import shutil

import numpy as np
import onnx
import onnx_ir
import pytest
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import ModelCard
from PIL import Image

import sffda
from sffda.data.sources import load_target
from sffda.encoders.stock import VisionOnlyEncoder
from sffda.exports.onnx import Session, trace
from sffda.exports.quantization import quantize
from sffda.exports.teacher import taught_by_run
from sffda.solvers.distillation import Teacher, distil, fit_correction
from tests import shapes, tiny
from tests.helpers import ROOT, column, command, load
from tests.shapes import SHAPES


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    return tiny.write_dinov2(tmp_path_factory.mktemp("dinov2"))


@pytest.fixture
def run(clip, photos, tmp_path):
    sffda.adapt(photos, model=clip, output=tmp_path / "out")
    return tmp_path / "out"


def card_of(folder):
    return ModelCard.load(folder / "README.md").text


def run_card(folder, image):
    """The variables that the card's code leaves."""
    code = card_of(folder).split("```")[1].removeprefix("python")
    scope = {}
    exec(code.replace("path/to/this/model", folder.as_posix()).replace("photo.jpg", image.as_posix()), scope)
    return scope


def images_in(folder):
    return sorted(folder.glob("*/*.png"))


def pipeline_answers(folder, images):
    classify = transformers.pipeline("image-classification", folder)
    return [answers[0]["label"] for answers in classify([str(image) for image in images])]


def assert_states_its_figures(report, folder, tmp_path):
    files = [file for file in folder.iterdir() if file.name[0] != "."]
    assert report["megabytes"] == pytest.approx(sum(file.stat().st_size for file in files) / 1e6, abs=0.02)
    figures = f"{report['megabytes']:.1f} MB", f"{report['speedup']['fp32']:.2f}x", f"{report['agreement']:.1f}%"
    assert all(figure in card_of(folder) for figure in figures)
    private = bytes(tmp_path.parent), b"site-packages"
    assert not [file for file in files if file.suffix == ".py" or any(path in file.read_bytes() for path in private)]


def test_int8_answers_as_the_model_does_and_keeps_its_rejection(backbones, photos, tmp_path):
    labels = {"circle/000.png": "circle", "triangle/003.png": "other", "triangle/007.png": "other"}
    sffda.adapt(photos, model=backbones["siglip"], classes=SHAPES[:3], labels=labels, output=tmp_path / "out")
    report = sffda.export(tmp_path / "out", format="int8", output=tmp_path / "int8")
    assert report["images"] == 20  # The other half was fitted to.
    assert report["agreement"] >= 95
    assert report["left_out"] == []
    assert_states_its_figures(report, tmp_path / "int8", tmp_path)

    scope = run_card(tmp_path / "int8", images_in(photos)[0])
    pixels = scope["processor"]([Image.open(image) for image in images_in(photos)], return_tensors="pt")
    (logits,) = scope["session"].run(None, {"pixel_values": pixels.pixel_values.numpy()})
    expected = load(tmp_path / "out")(**pixels).logits.detach().numpy()
    assert 3 in logits.argmax(axis=1)
    assert np.abs(logits - expected).mean() < 0.05 * expected.std()
    np.testing.assert_allclose(scope["logits"], logits[:1], atol=1e-3)  # alone as in a batch

    graph = onnx.load(tmp_path / "int8/model.onnx").graph
    weights = [
        onnx.numpy_helper.to_array(each) for each in graph.initializer if each.data_type == onnx.TensorProto.INT8
    ]
    assert sum(weight.ndim == 2 for weight in weights) >= 12  # the six layers of two blocks
    largest = max(np.abs(weight.astype(int)).max() for weight in weights)
    assert 2 * 255 * largest < 2**15  # what a processor without VNNI can add up
    assert {node.domain for node in graph.node} == {""}


def test_quantisation_survives_a_channel_of_outliers():
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 16)
    layer.weight.data[:, 0] /= 500
    tokens = torch.randn(40, 9, 64) * torch.tensor([500.0] + [1.0] * 63)
    exact = trace(layer, {"tokens": tokens[:2]}, ["outputs"]).model
    quantized = onnx_ir.to_proto(quantize(exact, [{"tokens": tokens[:20]}])).SerializeToString()
    expected = layer(tokens[20:])
    error = Session(quantized)({"tokens": tokens[20:]})["outputs"] - expected
    assert 1e-3 < error.norm() / expected.norm() < 0.1  # One scale for all would round the other channels to zero.


def test_the_correction_undoes_a_distortion_and_leaves_noise_alone():
    torch.manual_seed(0)
    exact = torch.randn(200, 16)
    distorted = exact @ (torch.eye(16) + 0.05 * torch.randn(16, 16))
    error = distorted[100:] @ fit_correction(distorted[:100], exact[:100]) - exact[100:]
    assert error.norm() < 0.05 * (distorted - exact)[100:].norm()

    noisy = exact + 0.05 * torch.randn(200, 16)
    error = noisy[16:] @ fit_correction(noisy[:16], exact[:16]) - exact[16:]
    assert error.norm() < 1.1 * (noisy - exact)[16:].norm()


def teacher_of(labels, classes, score=1.0):
    logits = 20.0 * F.one_hot(labels, classes)
    return Teacher(logits, labels, torch.full((len(labels),), score), given=torch.zeros(len(labels), dtype=torch.bool))


def test_a_given_label_outweighs_the_model_and_a_class_without_images_gets_nothing():
    logits = torch.tensor([[0.0, 9, 8]]).expand(3, -1)
    targets = Teacher(logits, torch.tensor([0, 0, 1]), torch.ones(3), torch.tensor([True, False, False])).targets
    assert targets[0].tolist() == [1, 0, 0]
    assert targets.argmax(dim=1).tolist() == [0, 1, 1]
    assert not targets[:, 2].any()


def test_cross_validation_does_not_credit_labels_learned_by_heart():
    torch.manual_seed(0)
    features = torch.randn(80, 400)
    labels = torch.arange(80) % 4
    distilled = distil(features, teacher_of(labels, 4))
    assert torch.equal(F.linear(features, distilled.weight, distilled.bias).argmax(dim=1), labels)
    assert (distilled.cross_validated == labels).float().mean() < 0.45


def test_the_small_head_sees_past_shared_variation_and_has_the_scores_of_its_teacher():
    torch.manual_seed(0)
    labels = torch.arange(600) % 3
    lighting = 3 * torch.randn(600, 1)
    features = F.one_hot(labels, 8) + lighting * torch.linspace(-1, 1, 8) + 0.1 * torch.randn(600, 8)
    distilled = distil(features[:300], teacher_of(labels[:300], 4, score=0.8))
    probs = F.linear(features[300:], distilled.weight, distilled.bias).softmax(dim=1)
    assert torch.equal(probs.argmax(dim=1), labels[300:])
    assert probs.amax(dim=1).mean() == pytest.approx(0.8, abs=0.03)
    assert not probs[:, 3].any()


def test_small_is_a_stock_classifier_that_reuses_the_run_s_features(clip, dinov2, photos, tmp_path, monkeypatch):
    result = sffda.adapt(photos, model=clip, second_model=dinov2, output=tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.delattr(VisionOnlyEncoder, "forward")  # Only the cache can give the features now.
        report = sffda.export(tmp_path / "out", format="small", encoder=dinov2, output=tmp_path / "small")
    assert report["images"] == 40
    assert_states_its_figures(report, tmp_path / "small", tmp_path)
    scope = run_card(tmp_path / "small", images_in(photos)[0])
    assert type(scope["classify"].model) is transformers.Dinov2ForImageClassification

    answers = pipeline_answers(tmp_path / "small", [photos / row["file_name"] for row in result.predictions])
    assert answers == column(sffda.predict(tmp_path / "small", photos), "label")
    on_learned_images = 100 * np.mean(np.equal(answers, column(result.predictions, "label")))
    assert 50 < report["agreement"] < on_learned_images


def test_small_learns_given_labels_and_examples_but_not_data_s_own(clip, photos, tmp_path):
    # Circles lie in a folder named "square", and the user calls them triangles. Only the examples show a square.
    shutil.copytree(photos / "circle", tmp_path / "data/square")
    shutil.copytree(photos / "cross", tmp_path / "data/cross")
    shutil.copytree(photos / "square", tmp_path / "examples/square")
    labels = {f"square/{image.name}": "triangle" for image in (photos / "circle").iterdir()}
    labels |= {f"cross/{image.name}": "cross" for image in sorted((photos / "cross").iterdir())[:5]}
    options = {"classes": SHAPES, "labels": labels, "examples": tmp_path / "examples"}
    sffda.adapt(tmp_path / "data", model=clip, output=tmp_path / "out", **options)
    report = sffda.export(tmp_path / "out", format="small", encoder=clip, output=tmp_path / "small")
    assert report["missing_classes"] == ["circle"]
    images = [photos / name for name in ("circle/000.png", "cross/001.png", "square/002.png")]
    assert pipeline_answers(tmp_path / "small", images) == ["triangle", "cross", "square"]


def test_the_teacher_is_the_run_s_table_with_its_scores(clip, photos, tmp_path):
    result = sffda.adapt(photos, model=clip, labels={"circle/000.png": "cross"}, output=tmp_path)
    predicted, teacher = taught_by_run(load(tmp_path), tmp_path, None, load_target(photos))
    assert predicted.target.file_names == column(result.predictions, "file_name")
    assert [SHAPES[label] for label in teacher.labels] == column(result.predictions, "label")
    assert teacher.scores.tolist() == pytest.approx(column(result.predictions, "score"))
    assert teacher.given.tolist() == [True] + [False] * 39


def test_small_learns_unknown_as_a_class_and_says_what_that_lacks(clip, photos, tmp_path):
    triangles = sorted((photos / "triangle").iterdir())
    labels = {f"triangle/{image.name}": "other" for image in triangles[:6]}
    sffda.adapt(photos, model=clip, classes=SHAPES[:3], labels=labels, output=tmp_path / "out")
    report = sffda.export(tmp_path / "out", format="small", encoder=clip, output=tmp_path / "small")
    assert "unknown" in report["left_out"][0]
    assert set(pipeline_answers(tmp_path / "small", triangles[:6])) == {"unknown"}


def test_small_names_the_classes_that_it_cannot_answer(clip, photos, tmp_path, capsys):
    classes = {"circle": "circle", "cross": "cross", "<b>box</b>": "square"}
    sffda.adapt(photos, model=clip, classes=classes, method="zero-shot", output=tmp_path / "out")
    for index, (image, shape, _) in enumerate(shapes.samples(24, seed=9)):  # new images, which the model labels
        if shape in classes:
            (tmp_path / "new").mkdir(exist_ok=True)
            image.save(tmp_path / f"new/{index}.png")
    (tmp_path / "new/broken.png").write_bytes(b"no image")
    flags = "--format=small", "--encoder", clip, "--output", tmp_path / "small"
    command("export", tmp_path / "out", tmp_path / "new", *flags)
    printed = capsys.readouterr().out
    assert "of 12 images, by cross-validation. It cannot answer '<b>box</b>'" in printed
    assert "It cannot answer" in card_of(tmp_path / "small")
    assert "<b>" not in card_of(tmp_path / "small")
    assert set(pipeline_answers(tmp_path / "small", images_in(photos))) == {"circle", "cross"}


@pytest.mark.parametrize("form", ["int8", "small"])
def test_without_images_nothing_is_loaded_or_written(run, photos, tmp_path, monkeypatch, form):
    monkeypatch.delattr("sffda.api.export.load_adapted")
    with pytest.raises(sffda.UserError, match="two or more distinct images, and has 1"):
        sffda.export(run, photos / "circle/000.png", format=form, output=tmp_path / "export")
    (run / "predictions.csv").unlink()
    (run / "run.yaml").unlink()
    with pytest.raises(sffda.UserError, match=r"and has 0\. Give them as DATA"):
        sffda.export(run, format=form, output=tmp_path / "export")
    assert not (tmp_path / "export").exists()


def test_what_cannot_be_exported_is_refused_with_a_reason(run, dinov2, photos, tmp_path):
    output = tmp_path / "export"
    with pytest.raises(sffda.UserError, match="--encoder is for --format small"):
        sffda.export(run, encoder=dinov2, output=output)
    with pytest.raises(sffda.UserError, match="Cannot load the model"):
        sffda.export(run, format="small", encoder=tmp_path / "nowhere", output=output)
    with pytest.raises(sffda.UserError, match="Every image is labelled"):
        sffda.export(run, [Image.open(photos / "cross/001.png")] * 2, format="small", encoder=dinov2, output=output)
    with pytest.raises(sffda.UserError, match="convolutional"):
        sffda.export(ROOT / "tests/format-1-resnet", photos, format="int8", output=output)
    assert not output.exists()


def test_a_released_checkpoint_with_two_encoders_is_quantised(photos, tmp_path):
    report = sffda.export(ROOT / "tests/format-1-dpc", photos, format="int8", output=tmp_path)
    assert report["agreement"] >= 95
