"""Leave-one-domain-out: each domain is run with the constants that are best on all the others."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import mean

from benchmarks.answers import Run, run_default
from benchmarks.calibration_fit import Uncalibrated, fit_calibration, solve_uncalibrated
from benchmarks.trials import WHOLE
from sffda.evaluation.verdict import VerdictConfig, evidence
from sffda.solvers.calibration import CalibrationConfig
from sffda.solvers.graph_mixture import SolverConfig
from sffda.solvers.solve import Config

SEARCHED = {
    "teacher_weight": (1.2, 1.6, 2.2),
    "graph_weight": (4.0, 6.0),
    "mismatch_weight": (2.0, 4.0),
    "zero_shot_weight": (0.0, 30.0),
}
GRID = [SolverConfig(**dict(zip(SEARCHED, values, strict=True))) for values in itertools.product(*SEARCHED.values())]
HELPED_THRESHOLDS = [step / 4 for step in range(4, 33)]
HELPED_PRECISION = 0.97

GridResults = Mapping[SolverConfig, Sequence[Uncalibrated]]


@dataclass(frozen=True)
class Constants:
    solver: Config
    verdict: VerdictConfig


def search_grid(runs: Sequence[Run]) -> GridResults:
    return {point: [solve_uncalibrated(run.trial, run.solution.embedding, point) for run in runs] for point in GRID}


def choose_constants(grid: GridResults, without: str | None) -> Constants:
    """The solver's weights, then the calibration of its answers, then the threshold of "helped"."""
    others = {point: [each for each in results if each.trial.domain != without] for point, results in grid.items()}
    best = max(others, key=lambda point: _objective(others[point]))
    calibration = fit_calibration(others[best])
    return Constants(Config(solver=best, calibration=calibration), _fit_verdict(others[best], calibration))


def run_again(run: Run, constants: Constants) -> Run:
    return run_default(run.trial, constants.solver, constants.verdict, run.solution.embedding)


def _objective(results: Sequence[Uncalibrated]) -> float:
    """The mean gain, in which the whole sets weigh as much as all the subsets together."""
    whole = mean(each.trial.gain(each.labels) for each in results if each.trial.kind == WHOLE)
    subsets = mean(each.trial.gain(each.labels) for each in results if each.trial.kind != WHOLE)
    return (whole + subsets) / 2


def _fit_verdict(results: Sequence[Uncalibrated], calibration: CalibrationConfig) -> VerdictConfig:
    """The lowest threshold at which "helped" has `HELPED_PRECISION` with the first backbone."""
    config = VerdictConfig()
    outcomes = [
        (evidence(each.labels, each.trial.zero_shot, each.embedding, config), each.trial.gain(each.labels))
        for each in results
        if each.trial.backbone == results[0].trial.backbone
        and 100 * each.scores(calibration).mean() >= config.min_accuracy
    ]
    for threshold in HELPED_THRESHOLDS:
        is_true = [gain > 0 for statistic, gain in outcomes if statistic > threshold]
        if not is_true or mean(is_true) >= HELPED_PRECISION:
            break
    return replace(config, helped=threshold)
