"""Each set's features, encoded once and kept as FEATURES/<set>.<encoder>.pt.

DATA has a folder for each set, with a subfolder for each class, and templates.json, from set to template. A set may
have its own prompts in <set>-classes.json. A feature file has `files`, `labels` and `images`, and a backbone's also
has `texts` and `scale`.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.trials import WHOLE, Trial
from sffda.config.settings import DEFAULT_MODEL, DEFAULT_SECOND_MODEL
from sffda.data.sources import load_target
from sffda.features.extraction import extract
from sffda.features.table import Features
from sffda.hardware import choose_hardware
from sffda.hub.loading import load_backbone, load_vision_only

SHORT_NAMES = {
    "siglip2": DEFAULT_MODEL,
    "siglip": "google/siglip-base-patch16-224",
    "clip": "timm/vit_base_patch16_clip_224.openai",
    "dino": DEFAULT_SECOND_MODEL,
}
OFFICE_31 = ("amazon", "dslr")


def parser_for(description: str | None) -> argparse.ArgumentParser:
    """With the arguments that `load_sets` reads, and the seeds."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", type=Path, metavar="FEATURES", help="the folder of feature files")
    parser.add_argument("--data", type=Path, help="labelled sets and templates.json, to make the missing files from")
    parser.add_argument("--sets", nargs="+", help="by default, all but those of Office-31")
    parser.add_argument("--model", default="siglip2", help="siglip2, siglip, clip, a Hub id or a folder")
    parser.add_argument("--second-model", default="dino", help="dino, none, a Hub id or a folder")
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12, 13, 14])
    return parser


@torch.no_grad()
def load_sets(arguments: argparse.Namespace, backbone: str | None = None) -> list[Trial]:
    """With that `backbone`, if not the one of the arguments."""
    backbone = backbone or arguments.model
    encoders = {"backbone": backbone}
    if arguments.second_model != "none":
        encoders["second"] = arguments.second_model
    sets = []
    for name in arguments.sets or _set_names(arguments.features, arguments.data):
        paths = {view: arguments.features / f"{name}.{Path(encoder).name}.pt" for view, encoder in encoders.items()}
        if missing := [path.name for path in paths.values() if not path.exists()]:
            if not arguments.data:
                print(f"Skipped {name}: no {missing[0]}, and no --data to make it from.", file=sys.stderr)
                continue
            for view, content in _encode(arguments.data, name, encoders).items():
                _save(content, paths[view])
        sets.append(replace(_read(name, paths), backbone=backbone))
    if not sets:
        sys.exit(f"{arguments.features} has no features of {backbone}. Give --data to make them.")
    return sets


def _set_names(features: Path, data: Path | None) -> list[str]:
    names = _templates(data) if data else {path.name.partition(".")[0] for path in features.glob("*.pt")}
    return sorted(name for name in names if name not in OFFICE_31)


def _templates(data: Path) -> dict[str, str]:
    return json.loads((data / "templates.json").read_text())


def _encode(data: Path, name: str, encoders: dict[str, str]) -> dict[str, dict[str, Any]]:
    """Each view's file, by the calls that `sffda adapt` makes."""
    ids = {view: SHORT_NAMES.get(encoder, encoder) for view, encoder in encoders.items()}
    target = load_target(data / name).keyed()
    prompts = data / f"{name}-classes.json"
    classes = target.classes(prompts if prompts.exists() else None)
    hardware = choose_hardware()
    model = load_backbone(ids["backbone"], classes.names, classes.prompts(_templates(data)[name]), hardware.device)
    second = load_vision_only(ids["second"], hardware) if "second" in ids else None
    extraction = extract(model.on_device(hardware), target, range(len(target)), second)
    labels = target.labels(classes.names)
    common = {"files": extraction.features.ids, "labels": torch.tensor([labels[row] for row in extraction.rows])}
    contents = {view: common | {"images": images} for view, images in extraction.features.views.items()}
    contents["backbone"] |= {"texts": model.prototypes.cpu(), "scale": float(1 / model.temperature)}
    return contents


def _save(content: dict[str, Any], path: Path) -> None:
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".unfinished")
    torch.save(content, unfinished)
    unfinished.rename(path)


def _read(name: str, paths: dict[str, Path]) -> Trial:
    contents = {view: torch.load(path) for view, path in paths.items()}
    backbone = contents["backbone"]
    if any(list(content["files"]) != list(backbone["files"]) for content in contents.values()):
        sys.exit(f"The feature files of {name} are of different images. Delete them, and give --data.")
    features = Features(list(backbone["files"]), {view: each["images"].float() for view, each in contents.items()})
    return Trial(name, WHOLE, features, backbone["scale"] * backbone["texts"].float(), backbone["labels"])
