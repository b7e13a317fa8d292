"""`sffda.dataset`: images and captions as one parquet dataset with a card."""

import logging
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
from huggingface_hub import DatasetCardData, HfApi

from sffda.data.classes import ClassSpec, read_classes
from sffda.data.images import decode
from sffda.data.metadata import without_metadata
from sffda.data.sources import Data, load_target
from sffda.data.storage import UnreadableImage, content
from sffda.data.tables import SPLIT
from sffda.data.target import Target
from sffda.errors import UserError
from sffda.files import writing
from sffda.hub.access import pushing, reserve
from sffda.hub.card import listed
from sffda.run.folder import claim

log = logging.getLogger(__name__)

SHARD_BYTES = 300_000_000
_SHARDS = f"{SPLIT}-*.parquet"
_CARD = """---
{metadata}
---

# Images of a target domain

{images:,} images for `sffda adapt`, in the split `{split}`. {captioned:,} have a `caption`. {labels}

```
sffda adapt path/to/this/dataset{flags}
```

The images keep the licence and the credit of their source.
"""


def dataset(
    data: Data,
    *,
    output: str | Path | None = None,
    push_to_hub: str | None = None,
    public: bool = False,
    overwrite: bool = False,
    classes: ClassSpec | None = None,
    **options: Any,
) -> str:
    """Save the dataset in `output`, push it, or both, and return where it is. The other keywords describe DATA."""
    if not (output or push_to_hub):
        raise UserError("The dataset has nowhere to go. Give --output, --push-to-hub or both.")
    target = load_target(data, **options)
    names = target.class_names if classes is None else read_classes(classes).names
    repo_id = push_to_hub and reserve(push_to_hub, public, "dataset")
    with TemporaryDirectory() as temporary:
        path = Path(output or temporary).expanduser()
        with claim(path, "dataset", overwrite) as folder, writing(path):
            files = _write(target, names, folder.staging)
            folder.publish()
        if not repo_id:
            return str(path)
        with pushing(repo_id, f"The dataset is safe in {path}." if output else ""):
            choice: dict[str, Any] = {"allow_patterns": files, "delete_patterns": _SHARDS}
            return HfApi().upload_folder(repo_id=repo_id, folder_path=path, repo_type="dataset", **choice).commit_url


def _write(target: Target, names: list[str], folder: Path) -> list[str]:
    labels = target.labels(names)
    labelled = any(label is not None for label in labels)
    text = datasets.Value("string")
    features = datasets.Features(image=datasets.Image(), file_name=text, caption=text)
    if labelled:
        features["label"] = datasets.ClassLabel(names=names)
    files = []
    images = 0
    captioned = 0
    for number, rows in enumerate(_shards(target, labels)):
        files.append(_SHARDS.replace("*", f"{number:05}"))
        columns = {name: [row[name] for row in rows] for name in features}
        datasets.Dataset.from_dict(columns, features).to_parquet(folder / files[-1])
        images = images + len(rows)
        captioned = captioned + sum(map(bool, columns["caption"]))
    if not images:
        raise UserError("None of the images can be read. Check the files.")
    metadata = DatasetCardData(
        task_categories=["image-classification"],
        tags=["sffda", "domain-adaptation"],
        configs=[{"config_name": "default", "data_files": [{"split": SPLIT, "path": _SHARDS}]}],
    )
    card = _CARD.format(
        metadata=metadata.to_yaml(),
        images=images,
        split=SPLIT,
        captioned=captioned,
        labels=f"The `label` is for evaluation only. The classes are: {listed(names)}." if labelled else "",
        flags="" if labelled else " --classes CLASSES",
    )
    (folder / "README.md").write_text(card, encoding="utf-8")
    return [*files, "README.md"]


def _shards(target: Target, labels: list[int | None]) -> Iterator[list[dict[str, Any]]]:
    rows = []
    size = 0
    for row, label in zip(target.dataset, labels, strict=True):
        name = row["file_name"]
        try:
            original = content(row["image"])
            decode({"bytes": original}, 1)
        except UnreadableImage as error:
            log.warning("Skipped %r: %s.", name, error)
            continue
        stored, suffix = without_metadata(original)
        rows.append(row | {"image": {"bytes": stored, "path": name + suffix}, "label": label})
        if (size := size + len(stored)) >= SHARD_BYTES:
            yield rows
            rows = []
            size = 0
    if rows:
        yield rows
