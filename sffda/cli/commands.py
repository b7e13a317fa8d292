"""What each command does. Results go to stdout, and all else to stderr."""

import json
import sys
from codecs import BOM_UTF8
from collections import deque
from pathlib import Path
from typing import Any

import sffda
from sffda.api.label_studio import task_lines
from sffda.cli.process import is_main, prepare_process
from sffda.config.settings import Settings
from sffda.errors import UserError
from sffda.files import csv_pieces, format_csv
from sffda.manifest import Manifest, check_file_output, write_result

DEFAULT_OUTPUT = "sffda-output"


def adapt(config: list[str] | None = None, defaults: dict[str, Any] | None = None, **options: Any) -> None:
    """Adapt a model to unlabeled images and save it."""
    options = {name: value for name, value in options.items() if value != []}  # no DATA
    settings = Settings.gather(options, config, {"output": DEFAULT_OUTPUT, **(defaults or {})})
    prepare_process()
    from sffda.run.adapt import run

    _say(run(settings).summary())


def predict(output: Path | None = None, overwrite: bool = False, format: str = "csv", **options: Any) -> None:
    """Classify images, as CSV or for Label Studio."""
    if output:
        _check_predictions_file(output, overwrite)
    prepare_process()
    from sffda.api.predict import iterate_predictions

    text = (csv_pieces if format == "csv" else task_lines)(iterate_predictions(**options))
    if not is_main():
        deque(text, maxlen=0)  # It still has its share to compute.
    elif output:
        write_result(output, text, "predict")
    else:
        sys.stdout.writelines(text)


def _check_predictions_file(path: Path, overwrite: bool) -> None:
    check_file_output(path)
    if path.exists() and path.stat().st_size and not (overwrite or path.name in Manifest(path.parent).names("predict")):
        with path.open("rb") as file:
            if b"file_name,label,score,head,runner_up" not in file.readline(100).removeprefix(BOM_UTF8).splitlines():
                raise UserError(f"{path} holds something else. Choose another --output, or add --overwrite.")


def evaluate(**options: Any) -> None:
    """Score a model against labels, as JSON."""
    prepare_process()
    _say(json.dumps(sffda.evaluate(**options), indent=2, ensure_ascii=False))


def caption(output: Path, **options: Any) -> None:
    """Describe the images that have no caption yet, as JSON lines."""
    prepare_process()
    _say(f"{len(sffda.caption(output=output, **options)):,} images have a caption in {output}")


def dataset(**options: Any) -> None:
    """Join images and captions into a dataset with a card."""
    prepare_process()
    print(sffda.dataset(**options))


def push(**options: Any) -> None:
    """Upload a checkpoint, its card and its run.yaml to the Hub."""
    prepare_process()
    print(sffda.push(**options))


def export(**options: Any) -> None:
    """Write a model that runs without remote code."""
    prepare_process()
    from sffda.api.export import summary

    print(f"Saved to {options['output']}. {summary(sffda.export(**options))}")


def report(**options: Any) -> None:
    """Write one HTML page that shows what a run did."""
    prepare_process()
    print(sffda.report(**options))


def suggest(output: Path | None = None, **options: Any) -> None:
    """List the images that are most worth labelling next, as CSV."""
    prepare_process()
    rows = sffda.suggest(output=output, **options)
    saved = f"Fill in the {len(rows)} labels in {output}, and give it to sffda adapt --labels."
    print(saved if output else format_csv(rows).removesuffix("\n"))


def review(**options: Any) -> None:
    """Open a local page to see a run's classes, label images and learn again."""
    prepare_process()
    sffda.review(**options)


def sort(**options: Any) -> None:
    """Copy a run's images into a folder for each class."""
    prepare_process()
    for folder, count in sffda.sort(**options).items():
        print(f"{count:>8,}  {folder}")


def reproduce(**options: Any) -> None:
    """Run a table of one of the papers, and print it beside the paper's figures."""
    prepare_process()
    _say(sffda.reproduce(**options))


def source_model(**options: Any) -> None:
    """Train a classifier on labelled source images, for dpc."""
    prepare_process()
    sffda.source_model(**options)
    _say(f"Saved to {options['output']}")


def cache(clear: bool = False) -> None:
    """Show the cache of encoded images, texts and captions, or clear it."""
    from sffda.features.cache import FeatureCache

    store = FeatureCache()
    if clear:
        store.clear()
    print(f"{store.root}: {store.size() / 1e9:.2f} GB of at most {store.limit / 1e9:g} GB")


def _say(text: str) -> None:
    if is_main():
        print(text)
