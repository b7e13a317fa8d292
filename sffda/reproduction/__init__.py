"""`sffda.reproduce`: one of the papers' tables, measured and set beside the paper's figures."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sffda import distributed
from sffda.api.source_model import source_model
from sffda.config.data import is_hub_id
from sffda.config.settings import DEFAULT_SOURCE_BACKBONE, Settings
from sffda.errors import UserError
from sffda.files import format_csv, write_atomically
from sffda.hashing import fingerprint
from sffda.manifest import write_result
from sffda.reproduction import grid, results
from sffda.reproduction.domains import Domain, find_domains, with_captions, with_test_split
from sffda.reproduction.inputs import check
from sffda.reproduction.proxies import proxy_rows
from sffda.reproduction.runs import measure, record_of
from sffda.training.estimate import duration

log = logging.getLogger(__name__)

SOURCE_EPOCHS = 10  # The papers do not say how long their source models train.

type Filter = str | int | Sequence[str | int] | None


def reproduce(
    benchmark: str,
    *,
    table: str = "main",
    root: str | Path | None = None,
    captions: str | Path | None = None,
    output: str | Path = "sffda-reproduce",
    method: Filter = None,
    domain: Filter = None,
    backbone: Filter = None,
    seed: Filter = None,
    dry_run: bool = False,
    keep_weights: bool = False,
    source_backbone: str | Path = DEFAULT_SOURCE_BACKBONE,
    **changes: Any,
) -> str:
    """Make the runs that are not yet in `output`, save the tables there as CSV, and return them as Markdown.

    `root` is the benchmark's folder or a Hub dataset. The other keywords are options of `adapt`, and override the
    paper's settings in every run.
    """
    known = grid.facts("benchmarks")[grid.chosen("benchmark", benchmark, grid.facts("benchmarks"))]
    table = "dpc" if table == "main" and not known["zero_shot"] else table
    described = grid.facts("tables")[grid.chosen("table", table, grid.facts("tables"))]
    output = Path(output).expanduser().absolute()
    name = f"{benchmark}-{table}"
    if "proxies" in described:
        rows = proxy_rows(benchmark, _listed(domain), _folder(captions, "--captions"), changes.get("model"))
        return _saved(rows, output / f"{name}.csv")

    cells = grid.cells(benchmark, table, _listed(method), _listed(domain), _listed(backbone))
    test_images = described.get("test_images", {}).get(benchmark)
    needed = dict.fromkeys(each for cell in cells for each in (cell.domain, cell.source) if each)
    texts = None if captions is None or "setup" in described else _folder(captions, "--captions")
    found = find_domains(benchmark, needed, str(root) if is_hub_id(root) else _folder(root, "--root"))
    if "setup" not in described:
        found = {each: with_captions(benchmark, found[each], texts) for each in found}
    if test_images:
        found = {each: with_test_split(benchmark, found[each], texts) for each in found}
    plan = [
        (cell, [_settings(cell, found, each, output, source_backbone, changes) for each in _listed(seed) or grid.SEEDS])
        for cell in cells
    ]
    checks = _checks(benchmark, plan, found, test_images, dry_run)
    if dry_run:
        states = [(settings, record_of(settings).exists()) for _, runs in plan for settings in runs]
        listing = [{"run": record_of(each).stem, "state": "done" if done else "to do"} for each, done in states]
        return f"{checks}\n\n{results.markdown(listing)}"
    log.info("%s", checks)

    measured = []
    for cell, runs in plan:
        target = found[cell.domain]
        records = []
        for settings in runs:
            if cell.source:
                prepare = partial(_train_source, found[cell.source], source_backbone, changes, settings)
            else:
                prepare = partial(distributed.run_on_main_process, _save_listing, target, output)
            records.append(measure(settings, target.uncaptioned, keep_weights, prepare))
        measured.append((cell, records))
    tasks = len(known["domains"]) * (len(known["domains"]) - 1 if "setup" in described else 1)
    scores = results.result_rows(measured, described.get("metric", known["metric"]), "oracle" in described, tasks)
    parts = [_saved(scores, output / f"{name}.csv"), _saved(results.cost_rows(measured), output / f"{name}-costs.csv")]
    changed = f"These runs differ from the paper's in: {', '.join(changes)}." if changes else ""
    return "\n\n".join(filter(None, [checks, *parts, *results.caveats(measured), changed]))


def _listed(values: Filter) -> list[str]:
    given = [values] if isinstance(values, str | int) else values or []
    return [part.strip() for value in given for part in str(value).split(",")]


def _folder(path: str | Path | None, flag: str) -> Path:
    if path is None or not Path(path).expanduser().is_dir():
        raise UserError(f"This table needs a folder as {flag}{f', and {path} is none' if path else ''}. Give one.")
    return Path(path).expanduser().absolute()


def _settings(
    cell: grid.Cell, found: dict[str, Domain], seed: str | int, output: Path, start: str | Path, changes: dict[str, Any]
) -> Settings:
    """A run's folder is named after a hash of its settings. Tables that share a run so share its result."""
    domain = found[cell.domain]
    options = cell.options | changes | domain.options | {"seed": seed, "method": cell.method}
    options |= {"overwrite": True, "keep_collapsed": True}
    if "filter" in domain.options:  # A dataset's domain narrows the protocol's filter, and must not replace it.
        options["filter"] = domain.options["filter"] + cell.conditions
    if cell.source:
        source = found[cell.source].options, str(start), cell.configs[0].endswith("-open"), changes.get("max_steps")
        options["source_model"] = output / "source-models" / f"{cell.source}-{seed}-{fingerprint([], source)[:8]}"
    settings = Settings.gather(options, cell.configs)
    digest = fingerprint([], sorted(settings.as_dict().items()), domain.digest, settings.method_code)[:8]
    paths = {"output": output / "runs" / f"{cell.task}-{cell.backbone}-{settings.method_name}-{seed}-{digest}"}
    if not cell.source:
        paths |= domain.options_with(_listing_of(domain, output))
    return replace(settings, run=settings.run.model_copy(update=paths))


def _listing_of(domain: Domain, output: Path) -> Path:
    return output / "inputs" / f"{domain.name}-{domain.digest[:8]}.jsonl"


def _save_listing(domain: Domain, output: Path) -> None:
    """Runs read their captions from it, so that the run.yaml of each repeats it."""
    path = _listing_of(domain, output)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, domain.listing())


def _checks(
    benchmark: str,
    plan: list[tuple[grid.Cell, list[Settings]]],
    found: dict[str, Domain],
    test_images: int | None,
    dry_run: bool,
) -> str:
    checked: dict[tuple[str, str], tuple[dict[str, Any], float]] = {}
    left = []
    notes = {}
    for cell, runs in plan:
        key = cell.domain, cell.backbone
        try:
            if key not in checked and cell.backbone not in notes:
                checked[key] = check(benchmark, found[cell.domain], cell.backbone, runs[0], test_images)
        except UserError as error:
            if not dry_run:
                raise
            notes[cell.backbone] = f"{cell.backbone} was not checked or timed. {error}"
        left += [checked.get(key, ({}, 0.0))[1] for settings in runs if not record_of(settings).exists()]
    total = sum(len(runs) for _, runs in plan)
    estimate = f"{len(left)} of {total} runs were still to do: {duration(sum(left))}."
    return "\n\n".join(
        filter(None, [results.markdown([row for row, _ in checked.values()]), *notes.values(), estimate])
    )


def _train_source(source: Domain, start: str | Path, changes: dict[str, Any], settings: Settings) -> None:
    folder = Path(str(settings.run.source_model))
    if not distributed.run_on_main_process((folder / "model.safetensors").exists):
        options = {"seed": settings.training.seed, "epochs": SOURCE_EPOCHS, "max_steps": changes.get("max_steps")}
        options |= source.options
        source_model(output=folder, model=start, classes=settings.run.classes, overwrite=True, **options)


def _saved(rows: list[results.Row], path: Path) -> str:
    if rows and distributed.is_main():
        write_result(path, format_csv(results.as_text(rows)), "reproduce")
    return results.markdown(rows)
