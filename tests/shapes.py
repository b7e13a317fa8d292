"""Drawn shapes in two domains, and tiny backbones pretrained on the first."""

import json
import random

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

SHAPES = ["circle", "cross", "square", "triangle"]
COLOURS = {"red": (220, 40, 40), "green": (40, 180, 40), "blue": (50, 70, 230), "yellow": (220, 200, 30)}
WORDS = ["<unk>", "<start>", "an", "image", "of", "a", "photo", "alarm", "clock", *SHAPES, *COLOURS, "<end>"]
SIZE = 32


def draw(shape, colour, rng, shifted=False):
    """A shape on white or, in the shifted domain, on noisy grey."""
    image = Image.new("RGB", (SIZE, SIZE), (205,) * 3 if shifted else "white")
    pen, fill = ImageDraw.Draw(image), COLOURS[colour]
    x, y, r = 16 + rng.randint(-2, 2), 16 + rng.randint(-2, 2), rng.randint(10, 12)
    if shape == "circle":
        pen.ellipse((x - r, y - r, x + r, y + r), outline=fill, width=4)
    elif shape == "square":
        pen.rectangle((x - r, y - r, x + r, y + r), fill=fill)
    elif shape == "triangle":
        pen.polygon([(x, y - r), (x - r, y + r), (x + r, y + r)], fill=fill)
    else:
        pen.line((x - r, y, x + r, y), fill=fill, width=5)
        pen.line((x, y - r, x, y + r), fill=fill, width=5)
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, 20 if shifted else 2, (SIZE, SIZE, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def samples(count, seed, shifted=False):
    """(image, shape, caption), with the shapes in turn."""
    rng = random.Random(seed)
    for index in range(count):
        shape, colour = SHAPES[index % len(SHAPES)], rng.choice(list(COLOURS))
        yield draw(shape, colour, rng, shifted), shape, f"a {colour} {shape}"


def write_folder(folder, count, seed=1):
    """A subfolder for each shape of the shifted domain. Returns the caption file, which lies beside `folder`."""
    lines = []
    for index, (image, shape, caption) in enumerate(samples(count, seed, shifted=True)):
        (folder / shape).mkdir(parents=True, exist_ok=True)
        image.save(folder / shape / f"{index:03}.png")
        lines.append(json.dumps({"file_name": f"{shape}/{index:03}.png", "caption": caption}))
    captions = folder.with_suffix(".jsonl")
    captions.write_text("\n".join(lines))
    return captions


def word_tokenizer(family):
    ids = {word: index for index, word in enumerate(WORDS)}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    frame = "<start> $A <end>" if family == "clip" else "$A <end>"
    specials = [(token, ids[token]) for token in ("<start>", "<end>")]
    tokenizer.post_processor = processors.TemplateProcessing(single=frame, special_tokens=specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", eos_token="<end>", pad_token="<end>"
    )


def random_backbone(family, width=32):
    tower = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 2, "num_hidden_layers": 3}
    end = len(WORDS) - 1
    text = {"vocab_size": len(WORDS), "max_position_embeddings": 12, "bos_token_id": 1, "eos_token_id": end}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=tower | text | {"pad_token_id": end},
        vision_config=tower | {"image_size": SIZE, "patch_size": 8},
        **({"projection_dim": width} if family == "clip" else {}),
    )
    model = transformers.AutoModel.from_config(config)
    model.logit_scale.data.fill_(3.0)
    square = {"height": SIZE, "width": SIZE}
    if family == "clip":
        processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": SIZE}, crop_size=square)
    else:
        processor = transformers.SiglipImageProcessorPil(size=square)
    return model, processor, word_tokenizer(family)


def pretrain(family, folder, steps=200):
    """Teach a stock model to match the first domain's images to their captions and to their class prompts."""
    torch.manual_seed(0)
    model, processor, tokenizer = random_backbone(family)
    images, shapes, captions = zip(*samples(512, seed=0), strict=True)
    pixels = processor(list(images), return_tensors="pt").pixel_values
    distinct = sorted(set(captions))
    texts = [f"an image of a {shape}" for shape in SHAPES] + distinct
    ids = tokenizer(texts, padding="max_length", max_length=12, return_tensors="pt").input_ids
    targets = torch.tensor([(SHAPES.index(s), distinct.index(c)) for s, c in zip(shapes, captions, strict=True)])
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    for _ in range(steps):
        rows = torch.randint(len(pixels), (32,))
        logits = model(input_ids=ids, pixel_values=pixels[rows]).logits_per_image.split([len(SHAPES), len(distinct)], 1)
        sum(map(torch.nn.functional.cross_entropy, logits, targets[rows].T, strict=True)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    for part in (model, processor, tokenizer):
        part.save_pretrained(folder)
    return folder
