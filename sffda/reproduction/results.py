"""From the records of runs to tables."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from sffda.reproduction.grid import Cell

type Row = dict[str, Any]
type Records = Sequence[Mapping[str, Any]]  # one for each seed


def result_rows(measured: Sequence[tuple[Cell, Records]], metric: str, oracle: bool, tasks: int) -> list[Row]:
    """A row for each cell, and one for the mean of each table row that was run on all of its `tasks`."""
    groups = defaultdict(list)
    for cell, records in measured:
        groups[cell.row, cell.backbone].append((cell, records))
    rows = []
    for group in groups.values():
        rows += [_row(cell, cell.task, [records], cell.paper, metric, oracle) for cell, records in group]
        if len(group) == tasks > 1:
            cell = group[0][0]
            rows.append(_row(cell, "mean", [records for _, records in group], cell.paper_mean, metric, oracle))
    return rows


def _row(cell: Cell, task: str, domains: list[Records], paper: float | None, metric: str, oracle: bool) -> Row:
    def by_seed(part: str) -> list[float]:
        """Nothing unless every run has this figure: a mean over the others would be inflated."""
        seeds = [[_figure(record, part, metric) for record in seed] for seed in zip(*domains, strict=True)]
        return [] if any(None in figures for figures in seeds) else list(map(fmean, seeds))

    scores = by_seed("best" if oracle else "last")
    image_only = by_seed("image-only")
    records = [record for records in domains for record in records]
    return {
        "row": cell.row,
        "backbone": cell.backbone,
        "domain": task,
        "best epoch (oracle)" if oracle else "last epoch": fmean(scores) if scores else None,
        "deviation": stdev(scores) if len(scores) > 1 else None,
        "paper": paper,
        "image-only": fmean(image_only) if image_only else None,
        "runs": len(records),
        "collapsed": sum(record["status"] != "finished" for record in records),
        "answered by teacher": sum(max(map(_answered_by_teacher, records)) for records in domains),
    }


def _figure(record: Mapping[str, Any], part: str, metric: str) -> Any:
    """A model that diverged has no answers, and so none that is right."""
    return 0.0 if record["status"] == "diverged" else record[part].get(metric)


def _answered_by_teacher(record: Mapping[str, Any]) -> int:
    return record.get("answered_by_teacher", 0)


def caveats(measured: Sequence[tuple[Cell, Records]]) -> list[str]:
    """What a reader of the figures must know about the runs behind them."""
    records = [record for _, records in measured for record in records]
    statuses = Counter(record["status"] for record in records)
    sentences = []
    if any(map(_answered_by_teacher, records)):
        sentences.append(
            "The student cannot answer for an image without a caption. Its figure includes the image-only head's "
            'answers for those, which "answered by teacher" counts.'
        )
    if statuses["collapsed"]:
        sentences.append(f"{statuses['collapsed']} of {len(records)} runs collapsed. Their accuracy is in the means.")
    if statuses["diverged"]:
        sentences.append(f"{statuses['diverged']} of {len(records)} runs diverged. They are 0 in the means.")
    return sentences


def cost_rows(measured: Sequence[tuple[Cell, Records]]) -> list[Row]:
    rows = []
    for cell, records in measured:
        if costs := [record["cost"] for record in records if "cost" in record]:
            means = {name: fmean(cost[name] for cost in costs) for name in costs[0]}
            means["trainable_millions"] = means.pop("trainable_parameters") / 1e6
            names = {"row": cell.row, "backbone": cell.backbone, "domain": cell.task}
            rows.append(names | {"paper's minutes": cell.paper_minutes} | means)
    return rows


def as_text(rows: Sequence[Row]) -> list[dict[str, str]]:
    def text(value: object) -> str:
        return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)

    return [{name: text(value) for name, value in row.items()} for row in rows]


def markdown(rows: Sequence[Row]) -> str:
    if not rows:
        return ""
    lines = [list(rows[0]), *(list(row.values()) for row in as_text(rows))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines)
