import pytest
import torch
import transformers
from PIL import Image

import sffda
from sffda import DpcForImageClassification
from sffda.classifiers import StockClassifier
from sffda.methods import activation
from tests import shapes, tiny
from tests.helpers import GENTLE, MASKS, column, command, load, pixels, same_weights
from tests.shapes import SHAPES


def test_a_source_model_is_a_stock_classifier(source, tmp_path):
    for index, (image, shape, _) in enumerate(shapes.samples(40, seed=8)):
        (tmp_path / shape).mkdir(exist_ok=True)
        image.save(tmp_path / shape / f"{index}.png")
    rows = sffda.predict(source, tmp_path)
    answers = transformers.pipeline("image-classification", model=str(source))(
        [str(tmp_path / row["file_name"]) for row in rows]
    )
    assert column(rows, "label") == [each[0]["label"] for each in answers]
    assert sffda.evaluate(source, tmp_path)["heads"]["image-only"]["accuracy"] > 60
    assert not list(source.glob("*.py"))


def test_by_default_only_the_last_layer_is_fitted(photos, tmp_path):
    vit = tiny.write_vit(tmp_path / "vit")
    command("source-model", photos, "--model", vit, "--output", tmp_path / "out")
    before, after = (
        transformers.AutoModelForImageClassification.from_pretrained(each) for each in (vit, tmp_path / "out")
    )
    assert same_weights(before.vit, after.vit) and list(after.config.id2label.values()) == SHAPES
    assert sffda.evaluate(tmp_path / "out", photos)["heads"]["image-only"]["accuracy"] > 50
    with pytest.raises(SystemExit, match="No image is labelled 'star'"):
        command("source-model", photos, "--classes", "circle,star", "--output", tmp_path / "other")


def test_a_classifier_with_an_unusual_processor_is_given_its_own_pixels(clip, photos, tmp_path):
    vit = tiny.write_vit(tmp_path)
    transformers.MobileViTImageProcessorPil(size={"shortest_edge": 32}, crop_size=32).save_pretrained(
        vit
    )  # It reads BGR.
    stock, image = StockClassifier.from_pretrained(vit), Image.open(photos / "cross/001.png")
    theirs = stock.image_processor(image, return_tensors="pt").pixel_values
    expected = stock.classifier(theirs).logits.softmax(dim=1).max().item()
    assert sffda.predict(vit, photos / "cross/001.png")[0]["score"] == pytest.approx(expected, abs=1e-4)
    model = DpcForImageClassification.join(
        sffda.SffdaForImageClassification.from_backbone(clip, SHAPES), stock, range(4)
    )
    torch.testing.assert_close(
        model.source_encoder.renormalise(model.image_processor(image, return_tensors="pt").pixel_values), theirs
    )


def of_transformers(config):
    def write(folder):
        transformers.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
        transformers.ConvNextImageProcessorPil(size={"shortest_edge": 64}).save_pretrained(folder)

    return write


def of_timm(architecture, **arguments):
    """Its folder is as timm's are on the Hub, with the processor's settings in the model's config."""

    def write(folder):
        processing = {"input_size": [3, 64, 64], "interpolation": "bicubic", "crop_pct": 1.0}
        config = transformers.TimmWrapperConfig(
            architecture=architecture, model_args=arguments, pretrained_cfg=processing, num_labels=7
        )
        transformers.TimmWrapperForImageClassification(config).save_pretrained(folder)

    return write


TOKENS = {"image_size": 64, "patch_size": 16, **tiny.TOWER}
STAGES = {"depths": [1, 2], "hidden_sizes": [8, 16]}
SWIN = {"embed_dim": 8, "depths": [1, 2], "num_heads": [1, 2], "window_size": 4}
ARCHITECTURES = {
    "resnet": of_transformers(transformers.ResNetConfig(embedding_size=8, **STAGES)),
    "convnext": of_transformers(transformers.ConvNextConfig(num_stages=2, **STAGES)),
    "mobilenet": of_transformers(transformers.MobileNetV2Config(depth_multiplier=0.1, initializer_range=0.3)),
    "swin": of_transformers(transformers.SwinConfig(image_size=64, **SWIN)),
    "beit": of_transformers(transformers.BeitConfig(**TOKENS)),
    "dinov2": of_transformers(transformers.Dinov2Config(**TOKENS)),
    "timm-resnet": of_timm("resnet18", channels=[8, 8, 16, 16]),
    "timm-vit": of_timm("vit_tiny_patch16_224", img_size=64, depth=2, embed_dim=24),
    "timm-swin": of_timm("swin_tiny_patch4_window7_224", img_size=64, **SWIN),
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_any_architecture_and_size_can_be_a_source_model(clip, photos, tmp_path, unjudged, architecture):
    torch.manual_seed(0)
    ARCHITECTURES[architecture](tmp_path / "pretrained")
    source = sffda.source_model(photos, model=tmp_path / "pretrained", output=tmp_path / "source")
    hidden, logits = activation.traced(source.vision, torch.randn(2, 3, 64, 64))
    heat = activation.grad_cam(hidden, logits, logits.argmax(dim=1))
    assert heat.shape[1] == heat.shape[2] and heat.amax(dim=(1, 2)).tolist() == [1, 1]

    options = {"method": "dpc", "source_model": tmp_path / "source", "model": clip, "epochs": 1, **GENTLE, **MASKS}
    result = sffda.adapt(photos, output=tmp_path / "out", activation_checkpointing=True, max_images=32, **options)
    assert torch.equal(load(tmp_path / "out")(pixels()).logits, result.model(pixels()).logits)
    assert not same_weights(result.model.source, source.classifier)
