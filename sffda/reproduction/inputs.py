"""Checking a domain's images and captions against the paper."""

from math import sqrt
from typing import Any

from sffda.config.settings import Settings
from sffda.errors import UserError
from sffda.evaluation.classifying import classify_all
from sffda.evaluation.metrics import score
from sffda.features.extraction import image_stream
from sffda.hardware import choose_hardware
from sffda.hub.loading import load_backbone
from sffda.reproduction.domains import Domain
from sffda.reproduction.grid import facts
from sffda.training.estimate import estimate

CHECKED_IMAGES = 1000


def check(
    benchmark: str, found: Domain, backbone: str, settings: Settings, test_images: int | None
) -> tuple[dict[str, Any], float]:
    """A row of the table of checks, and the seconds that one run is expected to take.

    `test_images` is the size of the paper's test split, if the table scores one.
    """
    domain = found.name
    known = facts("benchmarks")[benchmark]
    options = settings.run
    target = found.target
    expected = known["domains"][domain].get("images")
    metric = known["metric"]
    paper = dict(zip(known["domains"], known["zero_shot"].get(backbone, []), strict=False)).get(domain)
    captioned = sum(map(bool, target.captions))
    row = {"domain": domain, "backbone": backbone, "images": len(target), "paper's images": expected}
    faults = ["image count"] if expected not in (None, len(target)) else []
    faults += ["captions"] if 0 < captioned < len(target) else []
    if test_images:
        row |= {"test images": len(found.test_split), "paper's test images": test_images}
        faults += ["test split"] if len(found.test_split) != test_images else []

    classes = target.classes(options.classes)
    hardware = choose_hardware(settings.training.precision, settings.training.device)
    prompts = classes.prompts(options.template)
    model = load_backbone(
        options.model,
        classes.names,
        prompts,
        hardware.device,
        stretch=options.resize == "stretch",
        imagenet_statistics=options.normalize == "imagenet",
    )
    some = target.select(target.sample(CHECKED_IMAGES))
    result = classify_all(model, some, hardware)
    accuracy = score(result.final, some.select(result.rows).labels(classes.names), classes.names).get(metric)
    if accuracy is None:
        data = found.options["data"]
        raise UserError(f"No image of {data} has a label of {benchmark}. Keep each class in a subfolder.")
    sampling = sqrt(accuracy * (100 - accuracy) / len(some) * (1 - len(some) / len(target)))
    faults += ["zero-shot"] if paper and not options.open_set and abs(accuracy - paper) > 1 + 2 * sampling else []

    args = settings.training.resolved(len(target), len(classes.names), model.vision.model_type)
    model = model.on_device(hardware, args)
    texts = [text for text in target.captions if text]
    seconds = estimate(model, image_stream(model.vision, target.dataset), texts, args).seconds
    row |= {"captions": captioned, "zero-shot": accuracy, "paper's zero-shot": paper}
    return row | {"differs in": ", ".join(faults) or "nothing"}, seconds * (2 if options.source_model else 1)
