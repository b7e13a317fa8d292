"""The runs that make up one of the papers' tables."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from sffda.config.files import packaged, read_config
from sffda.config.methods import METHODS, names_a_file
from sffda.errors import UserError, examples

SEEDS = (2020, 2026, 2027)


@cache
def facts(name: str) -> dict[str, Any]:
    """The content of benchmarks.yaml or tables.yaml."""
    return yaml.safe_load(files(__package__).joinpath(f"{name}.yaml").read_text(encoding="utf-8"))


@cache
def _packaged(config: str) -> dict[str, Any]:
    """A table's cells ask for the same few configs hundreds of times."""
    return read_config(config)


def class_names(benchmark: str) -> list[str]:
    return list(_packaged(f"{benchmark}/classes")["classes"])


def domain_names(benchmark: str, domain: str) -> list[str]:
    """The names that its folder, list file or captions may go by."""
    return [domain, *facts("benchmarks")[benchmark]["domains"][domain].get("names", [])]


@dataclass(frozen=True)
class Cell:
    """One figure of a table: the mean over seeds of runs with these configs and options.

    Attributes:
        source: The source domain, for DPC.
        paper: The paper's figure. `paper_mean` is its mean over all domains, and `paper_minutes` its time.
    """

    row: str
    backbone: str
    domain: str
    source: str | None
    configs: tuple[str, ...]
    options: dict[str, Any]
    paper: float | None = None
    paper_mean: float | None = None
    paper_minutes: float | None = None

    @property
    def task(self) -> str:
        return f"{self.source}-to-{self.domain}" if self.source else self.domain

    @property
    def method(self) -> str:
        return self._all_options["method"]

    @property
    def conditions(self) -> list[str]:
        """The filter by which its protocol keeps only some of a domain's images."""
        return self._all_options.get("filter", [])

    @property
    def _all_options(self) -> dict[str, Any]:
        return {name: value for config in self.configs for name, value in _packaged(config).items()} | self.options


def chosen(kind: str, name: str, known: Sequence[str] | dict[str, Any]) -> str:
    if name not in known:
        raise UserError(f"There is no {kind} {name!r}. Choose from {examples(known, 20)}.")
    return name


def cells(
    benchmark: str, table: str, methods: Sequence[str] = (), domains: Sequence[str] = (), backbones: Sequence[str] = ()
) -> list[Cell]:
    """The table's cells that pass the filters. A method that is not among its rows is added as one."""
    described = facts("tables")[table]
    names = list(facts("benchmarks")[benchmark]["domains"])
    rows = dict(_rows(described))
    everything = list(_cells(benchmark, described, rows, names))
    if not everything:
        raise UserError(f"The table {table} has no runs on {benchmark}. Choose another --table.")
    known = {name for cell in everything for name in (cell.row, cell.method)}
    own = [name for name in methods if name not in known and (names_a_file(name) or name in METHODS)]
    added = {name.rpartition(":")[2]: {"options": {"method": name}} for name in own}
    everything += _cells(benchmark, described, added, names)
    listed = {cell.row for cell in everything}
    filters: dict[str, tuple[Sequence[str], Callable[[Cell], set[str]]]] = {
        # A row's name is more exact than its method's: "dssg" is not its ablations.
        "method": (methods, lambda cell: {cell.row} | ({cell.method} - listed)),
        "domain": (domains, lambda cell: {cell.domain, cell.task}),
        "backbone": (backbones, lambda cell: {cell.backbone}),
    }
    for kind, (wanted, names_of) in filters.items():
        for name in wanted:
            chosen(kind, name, sorted(set().union(*map(names_of, everything))))
        everything = [cell for cell in everything if not wanted or names_of(cell) & set(wanted)]
    return everything


def _rows(table: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, row in table["rows"].items():
        if "sweep" not in row:
            yield name, row
        for option, values in row.get("sweep", {}).items():
            yield from (
                (f"{option}={value}", {"options": row.get("options", {}) | {option: value}}) for value in values
            )


def _cells(benchmark: str, table: dict[str, Any], rows: dict[str, Any], domains: list[str]) -> Iterator[Cell]:
    paired = "setup" in table
    configs = packaged()
    tasks = [(target, source) for target in domains for source in (domains if paired else [None]) if source != target]
    for backbone in ["vitb16"] if paired else table.get("backbones", ["rn50", "rn101", "vitb16"]):
        for name, row in rows.items():
            paper = row.get("paper", {}).get("rn" if backbone.startswith("rn") else backbone, {}).get(benchmark)
            each = paper if isinstance(paper, list) else [None] * len(tasks)
            mean = sum(paper) / len(paper) if isinstance(paper, list) else paper
            minutes = (backbone == "vitb16" and row.get("minutes", {}).get(benchmark)) or [None] * len(tasks)
            options = table.get("options", {}) | row.get("options", {})
            for at, (domain, source) in enumerate(tasks):
                setup = f"{benchmark}/{table['setup'] if paired else f'{domain}-{backbone}'}"
                layers = (setup, row["config"]) if "config" in row else (setup,)
                if setup in configs:
                    yield Cell(name, backbone, domain, source, layers, options, each[at], mean, minutes[at])
