"""Inputs for the speed benchmark that need no download: random weights of the real shapes, and drawn images."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import transformers
from PIL import Image, ImageDraw, ImageFilter
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = [f"w{index}" for index in range(3000)]


def class_names(count):
    """Names of one or two words."""
    return [" ".join(WORDS[2 * index : 2 * index + 1 + index % 2]) for index in range(count)]


def captions(count):
    """As long as BLIP-3's for Office-Home, 6 to 31 words. None repeats or shares a start, which would favour us."""
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=rng.randint(6, 31))) for _ in range(count)]


def write_backbone(folder, family, tiny=False):
    """CLIP ViT-B/16 or SigLIP B/16, with a tokenizer of whole words. A `tiny` CLIP still has embeddings of 768."""
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    small = {"text_config": tower, "vision_config": tower | {"image_size": 8, "patch_size": 8}, "projection_dim": 768}
    config = transformers.AutoConfig.for_model(family, **small if tiny else {"vision_config": {"patch_size": 16}})
    ids = {word: index for index, word in enumerate(["<unk>", "<start>", "<end>", "an", "image", "of", "a", *WORDS], 1)}
    config.text_config.update({"bos_token_id": ids["<start>"], "eos_token_id": ids["<end>"]})
    model = transformers.AutoModel.from_config(config)
    model.logit_scale.data.fill_(4.6)

    words = Tokenizer(models.WordLevel({"<zero>": 0} | ids, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    specials = [(token, ids[token]) for token in ("<start>", "<end>")]
    words.post_processor = processors.TemplateProcessing(single="<start> $A <end>", special_tokens=specials)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<end>",
        model_max_length=config.text_config.max_position_embeddings,
        model_input_names=["input_ids"],
    )
    images = transformers.CLIPImageProcessorPil() if family == "clip" else transformers.SiglipImageProcessorPil()
    if tiny:
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
        model.text_model.encoder.layers[0].self_attn.out_proj.weight.data *= 20  # so that words outweigh the end token
    for part in (model, tokenizer, images):
        part.save_pretrained(folder)
    return folder


def write_images(folder, count, size=(512, 384)):
    """JPEGs of blurred ellipses under grain, which compress about as photographs do, and a file of captions."""
    folder.mkdir()
    grain = Image.effect_noise(size, 40).convert("RGB")

    def write(index):
        rng = random.Random(index)
        image = Image.new("RGB", (256, 192), tuple(rng.choices(range(256), k=3)))
        for _ in range(12):
            x, y = rng.randrange(256), rng.randrange(192)
            ImageDraw.Draw(image).ellipse((x - 40, y - 30, x + 40, y + 30), tuple(rng.choices(range(256), k=3)))
        Image.blend(image.filter(ImageFilter.BLUR).resize(size), grain, 0.1).save(folder / f"{index}.jpg", quality=90)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(count)))
    texts = {f"{index}.jpg": text for index, text in enumerate(captions(count))}
    folder.with_suffix(".json").write_text(json.dumps(texts))
    return folder


def tiny_images(count, seed=0):
    """The files of 8 × 8 images, each one of a thousand patterns under noise of its own."""
    patterns = np.random.default_rng(0).integers(128, size=(1000, 192), dtype=np.uint8)
    rng = np.random.default_rng([1, seed])
    pixels = patterns[rng.integers(1000, size=count)] + rng.integers(128, size=(count, 192), dtype=np.uint8)
    return [b"P6 8 8 255\n" + each.tobytes() for each in pixels]
