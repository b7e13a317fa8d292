"""DSSG's Table IX, from caption files alone: the folder in a caption's path is its label."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sffda.config.files import read_config
from sffda.data.classes import read_classes
from sffda.errors import UserError
from sffda.evaluation.captions import caption_proxies, similarity_accuracy
from sffda.features.streams import TextStream
from sffda.hardware import choose_hardware
from sffda.hub.loading import load_backbone
from sffda.reproduction.grid import chosen, facts
from sffda.reproduction.released import labelled_captions

log = logging.getLogger(__name__)


def proxy_rows(benchmark: str, domains: Sequence[str], folder: Path, backbone: str | None) -> list[dict[str, Any]]:
    known = list(facts("benchmarks")[benchmark]["domains"])
    if benchmark not in facts("tables")["table-9"]["proxies"]["ambiguity"]:
        raise UserError(f"Table IX does not cover {benchmark}. Choose office-31, office-home or visda.")
    config = read_config(f"{benchmark}/{known[0]}-vitb16")
    classes = read_classes(config["classes"])
    rows = []
    hardware = choose_hardware()
    try:
        name = backbone or config["model"]
        encoder = load_backbone(name, classes.names, classes.prompts(), hardware.device).on_device(hardware).text
    except UserError as error:
        encoder = None
        log.warning("The two similarities are left out. %s", error)

    for domain in [chosen("domain", name, known) for name in domains] or known:
        captions, labels = labelled_captions(benchmark, domain, folder)
        figures: dict[str, Any] = caption_proxies(captions, labels, classes.names, classes.prompts()) or {}
        if encoder:
            texts = TextStream(encoder, captions).embeddings()
            for name, template in (("class_name", "{}"), ("prompted_class", None)):
                anchors = TextStream(encoder, [group[0] for group in classes.prompts(template)]).embeddings()
                figures[f"{name}_similarity"] = similarity_accuracy(texts, anchors, labels)
        for name, paper in facts("tables")["table-9"]["proxies"].items():
            reported = paper[benchmark][known.index(domain)]
            rows.append({"domain": domain, "proxy": name, "measured": figures.get(name), "paper": reported})
    return rows
