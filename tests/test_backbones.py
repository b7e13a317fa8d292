"""The contract of a backbone: what holds for every family, on tiny random weights."""

import json
from string import ascii_lowercase

import open_clip
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

import sffda
from sffda import fast
from sffda.data import loader
from sffda.encoders.stock import ImageEncoder, VisionOnlyEncoder
from sffda.fast import kernels
from sffda.fast.towers import FastEncoder
from sffda.features.encoding import Embedder
from sffda.features.streams import embed_images
from tests import tiny
from tests.helpers import column, load, pixels, same_weights
from tests.shapes import SHAPES, SIZE, word_tokenizer

TEXTS = ["a red circle", "an image of a cross", "a"]


def of_transformers(family, processor, **vision):
    def write(folder):
        letters = {token: index for index, token in enumerate(["<pad>", "<eos>", "<unk>", "▁", *ascii_lowercase])}
        tokenizer = transformers.Siglip2Tokenizer(letters, []) if family == "siglip2" else word_tokenizer("clip")
        text = {"vocab_size": len(tokenizer), "max_position_embeddings": 24, "bos_token_id": 1}
        text |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
        towers = {"text_config": tiny.TOWER | text, "vision_config": tiny.TOWER | vision | {"patch_size": 8}}
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **towers)).eval()
        for part in (model, processor, tokenizer):
            part.save_pretrained(folder)

        def embed(image):
            ids = tokenizer(
                TEXTS, padding="max_length", max_length=24, padding_side="right", return_tensors="pt"
            ).input_ids
            output = model(input_ids=ids, **processor(image, return_tensors="pt"))
            return output.image_embeds, output.text_embeds

        return embed

    return write


def of_open_clip(vision, **text):
    """The repository has no tokenizer files, so open_clip's own is the reference."""

    def write(folder):
        text_shape = {"context_length": 12, "width": 16, "heads": 2, "layers": 2} | text
        shape = {"embed_dim": 32, "vision_cfg": {"image_size": SIZE} | vision, "text_cfg": text_shape}
        model = tiny.write_open_clip(folder, shape, tokenizer=False)
        transform = open_clip.image_transform(SIZE, is_train=False)
        texts = open_clip.tokenize(TEXTS, 12)
        return lambda image: (model.encode_image(transform(image)[None], True), model.encode_text(texts, True))

    return write


def of_timm(name, pool, **arguments):
    return {"timm_model_name": name, "timm_pool": pool, "timm_proj": "linear", "timm_model_kwargs": arguments}


NAFLEX = transformers.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=16)
CROPPED = transformers.CLIPImageProcessorPil(size={"shortest_edge": SIZE}, crop_size=SIZE)
FAMILIES = {
    "siglip2-naflex": of_transformers("siglip2", NAFLEX, num_patches=16),
    "metaclip-2": of_transformers("metaclip_2", CROPPED, image_size=SIZE),
    "bioclip": of_open_clip({"patch_size": 8, "width": 32, "head_width": 16, "layers": 2}),
    "pe-core": of_open_clip(of_timm("vit_pe_core_tiny_patch16_384", "map", depth=2, img_size=SIZE)),
    "mobileclip": of_open_clip(
        of_timm("fastvit_mci0", "avg", layers=[1, 1, 1, 1], embed_dims=[16, 32, 64, 128]), no_causal_mask=True
    ),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    """Its folder, and a function that gives its library's own embeddings of an image and of `TEXTS`."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp(request.param)
    return folder, FAMILIES[request.param](folder)


def inputs_of(model, photos):
    image = Image.open(photos / "cross/001.png").resize((48, 32))
    return image, model.image_processor(image, return_tensors="pt")


def test_the_embeddings_are_the_librarys_own(family, photos):
    model = sffda.SffdaForImageClassification.from_backbone(family[0], SHAPES)
    image, _ = inputs_of(model, photos)
    preprocess = model.vision.preprocess
    images = model.encode_images(preprocess.collate([preprocess(image)], model.device))
    torch.testing.assert_close((images, model.encode_texts(model.tokenize(TEXTS))), family[1](image), atol=1e-4, rtol=0)
    assert model.vision.dim == model.text.dim == images.shape[1]


@pytest.mark.parametrize("train", [None, "tail", "lora", "full"])
def test_a_backbone_adapts_and_its_checkpoint_predicts(
    family, photos, captions, tmp_path, unjudged, monkeypatch, train
):
    monkeypatch.setattr("sffda.evaluation.checks.SAME_COSINE", 2)  # Random text towers tell little apart.
    options = {"method": "dssg-pac", "captions": captions, "train": train, "max_steps": 2, "head_epochs": 1}
    options |= {"learning_rate": 1e-3, "batch_size": 8, "activation_checkpointing": train == "full"}
    result = sffda.adapt(photos, model=family[0], output=tmp_path, **options if train else {})
    start = sffda.SffdaForImageClassification.from_backbone(family[0], SHAPES)
    for ours, theirs in zip(result.model.encoders, start.encoders, strict=True):
        assert same_weights(ours.blocks, theirs.blocks) == (train is None)

    loaded = load(tmp_path)
    image, inputs = inputs_of(loaded, photos)
    ids = loaded.tokenize(TEXTS[:1]) if train else None
    torch.testing.assert_close(loaded(**inputs, input_ids=ids).logits, result.model(**inputs, input_ids=ids).logits)
    (row,) = sffda.predict(tmp_path, image)
    stock = loaded(**inputs, output_hidden_states=True).logits
    assert row["score"] == pytest.approx(stock.softmax(dim=1).max().item(), abs=1e-3)
    assert train or sffda.report(tmp_path).exists()


def test_a_plain_vit_of_open_clip_becomes_a_clip_model_on_the_fast_path(tmp_path):
    FAMILIES["bioclip"](tmp_path)
    model = sffda.SffdaForImageClassification.from_backbone(tmp_path, SHAPES)
    assert type(model.vlm) is transformers.CLIPModel and all(isinstance(each, FastEncoder) for each in model.encoders)


def test_a_text_tower_that_needs_remote_code_is_refused(tmp_path):
    FAMILIES["bioclip"](tmp_path)
    (tmp_path / "text").mkdir()
    remote = {"model_type": "theirs", "auto_map": {"AutoConfig": "planted.Config"}}
    (tmp_path / "text/config.json").write_text(json.dumps(remote))
    config = json.loads((tmp_path / "open_clip_config.json").read_text())
    config["model_cfg"]["text_cfg"]["hf_model_name"] = str(tmp_path / "text")
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="custom code"):
        sffda.SffdaForImageClassification.from_backbone(tmp_path, SHAPES)


def test_without_a_private_operation_the_plain_products_are_used(new_model, monkeypatch):
    expected = new_model()(pixels()).logits
    monkeypatch.setattr(kernels, "_product", lambda *_, **__: torch.ops.mkldnn.no_such_operation())
    monkeypatch.setattr(kernels, "has_onednn", kernels.has_onednn.__wrapped__)
    torch.testing.assert_close(new_model()(pixels()).logits, expected, atol=1e-4, rtol=1e-4)


def test_where_our_blocks_differ_the_stock_forward_pass_is_used(new_model, monkeypatch):
    expected = new_model()(pixels()).logits
    monkeypatch.setattr("sffda.fast.blocks.feed_forward", lambda mlp, inputs: inputs.flip(-1))
    monkeypatch.setattr(fast, "matches_stock", fast.matches_stock.__wrapped__)
    model = new_model()
    assert type(model.vision) is ImageEncoder
    torch.testing.assert_close(model(pixels()).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_vision_only_model_is_a_second_view_of_images_that_are_decoded_once(
    clip, photos, dataset, tmp_path, monkeypatch
):
    stock = transformers.Dinov2Model.from_pretrained(tiny.write_dinov2(tmp_path))
    model = sffda.SffdaForImageClassification.from_backbone(clip, SHAPES)
    encoders = model.vision, VisionOnlyEncoder.from_pretrained(tmp_path)
    decoded, decode = [], loader.decode
    monkeypatch.setattr(loader, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    (embedded,) = embed_images(list(map(Embedder, encoders)), dataset, range(40))
    first, second = embedded.views
    assert len(decoded) == 40 and second.shape == (40, encoders[1].dim)

    image = Image.open(photos / column(dataset, "file_name")[0])
    resized = encoders[1].preprocess.collate([encoders[1].preprocess(image)], stock.device)
    theirs = encoders[1].preprocess.processor(image, return_tensors="pt").pixel_values
    assert (resized - theirs).abs().max() * 255 * min(encoders[1].preprocess.processor.image_std) < 1.01  # one level
    tokens = stock(resized).last_hidden_state[0]
    torch.testing.assert_close(second[0], torch.cat([tokens[0], tokens[1:].mean(dim=0)]), atol=1e-4, rtol=0)
    theirs = model.vlm.get_image_features(**model.image_processor(image, return_tensors="pt")).pooler_output
    torch.testing.assert_close(first[:1], F.normalize(theirs), atol=1e-4, rtol=0)
