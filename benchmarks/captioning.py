"""Captioning speed and quality: python -m benchmarks.captioning DATA [PART ...]. DATA is as for accuracy.py."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.image_utils import load_image

import sffda
from benchmarks import accuracy
from benchmarks.accuracy import header, row
from sffda.captioners.options import DEFAULT_CAPTIONER, CaptionOptions
from sffda.cli.process import prepare_process
from sffda.data.classes import read_classes
from sffda.data.sources import load_target
from sffda.training.hardware import DTYPES, choose_precision


def one_at_a_time(files):
    """Seconds an image with the calls that the captioner's card shows, once the model is loaded."""
    dtype = DTYPES[choose_precision(torch.device("cpu"))]
    processor = AutoProcessor.from_pretrained(DEFAULT_CAPTIONER)
    model = AutoModelForImageTextToText.from_pretrained(DEFAULT_CAPTIONER, dtype=dtype)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": CaptionOptions().prompt}]}]
    start = time.perf_counter()
    for file in files:
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[load_image(str(file))], return_tensors="pt")
        model.generate(**inputs, max_new_tokens=CaptionOptions().caption_tokens)
    return (time.perf_counter() - start) / len(files)


def trashnet():
    """Our time is for the whole set, with the model's loading and an empty cache."""
    folder = accuracy.ROOT / "trashnet"
    theirs = one_at_a_time(sorted(folder.glob("*/*"))[::150])
    with tempfile.TemporaryDirectory() as work:
        made, start = Path(work) / "captions.jsonl", time.perf_counter()
        with patch.dict(os.environ, {"SFFDA_CACHE": work}):
            count = len(sffda.caption(folder, output=made))
        ours = (time.perf_counter() - start) / count
        header("one at a time", "sffda caption", "ratio")
        row(f"{theirs:.1f} s", f"{ours:.2f} s", theirs / ours)
        header("captions", "the default", "DSSG-PAC: student", "image-only")
        for name, captions in (("sffda caption", made), ("reference", accuracy.captions("trashnet"))):
            default = accuracy.adapt("trashnet", captions=captions, **accuracy.BRIEF)
            heads = accuracy.adapt("trashnet", captions=captions, method="dssg-pac").metrics["heads"]
            row(name, default.final, heads["student"]["accuracy"], heads["image-only"]["accuracy"])


def prompts():
    """The paper's prompt against one built from the template and the class names, on every sixth image."""
    header("set", "prompt", "captions that name the right class", "the default's accuracy", "captions used")
    for name in accuracy.SETS[:3]:
        task, folder = accuracy.prompts(accuracy.ROOT, name), accuracy.ROOT / name
        words = ", ".join(wordings[0] for wordings in read_classes(task["classes"]).wordings.values())
        blank = task.get("template", "an image of a {}").format("___").rstrip(".")
        questions = {
            "paper": CaptionOptions().prompt,
            "task": f"This is {blank}, where the blank is one of: {words}. Which is it?",
        }
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as listing:
            print(*load_target(folder).file_names[::6], sep="\n", file=listing, flush=True)
            for kind, prompt in questions.items():
                run = accuracy.adapt(
                    name, listing.name, root=folder, captioner="default", prompt=prompt, **accuracy.BRIEF
                )
                used = "yes" if run.metrics["losses"] else "no"
                row(name, kind, run.metrics["caption_proxies"]["implicit_matching"], run.final, used)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (trashnet, prompts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, metavar="DATA")
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    arguments = parser.parse_args()
    accuracy.ROOT, accuracy.CARDS = arguments.root, None
    prepare_process()
    for part in arguments.parts:
        parts[part]()
