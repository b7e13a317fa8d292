"""Images of no class: each set is run with two fifths of its class names withheld, and then with all of them.

    python -m benchmarks.open_sets FEATURES [--data DATA]

It scores the images that a run sets aside, and the solver's answers for the others. The saved model's rejection is
fitted to those decisions, and is not scored. feature_files.py describes FEATURES and DATA.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import harmonic_mean, mean

import torch
from torch import Tensor

from benchmarks.answers import run_default
from benchmarks.feature_files import load_sets, parser_for
from benchmarks.labelling import label_in_rounds, no_mistakes
from benchmarks.printing import header, row
from benchmarks.trials import Trial, generator_for, percent
from sffda.cli.process import prepare_process
from sffda.solvers.open_set import find_unknown, two_means
from sffda.solvers.problem import UNLABELLED
from sffda.solvers.solve import solve

WITHHELD = 0.4
LABELS_A_CLASS = 2
LABELS_OF_NO_CLASS = 4


def withhold_names(whole: Trial, seed: int) -> Trial:
    """The images of the withheld classes get the class after the last that is named."""
    order = torch.randperm(len(whole.weight), generator=generator_for(whole, seed))
    named = max(2, round((1 - WITHHELD) * len(order)))
    return replace(whole, weight=whole.weight[order[:named]], truth=order.argsort()[whole.truth].clamp(max=named))


def by_search(trial: Trial, expected: bool = False) -> Tensor:
    unknown = find_unknown(trial.problem, expected)
    answers = torch.full_like(trial.truth, len(trial.weight))
    answers[~unknown] = run_default(trial.select((~unknown).nonzero().flatten())).labels
    return answers


def by_confidence(trial: Trial) -> Tensor:
    """The baseline: two-means on zero-shot's confidence."""
    scores, answers = trial.zero_shot.softmax(dim=1).max(dim=1)
    return answers.masked_fill(scores < two_means(scores), len(trial.weight))


def by_labels_of_no_class(trial: Trial) -> Tensor:
    """The only labels are of a few random images of no class."""
    rows = (trial.truth == len(trial.weight)).nonzero().flatten()
    rows = rows[torch.randperm(len(rows), generator=generator_for(trial, 0))[:LABELS_OF_NO_CLASS]]
    labels = torch.full_like(trial.truth, UNLABELLED).index_put((rows,), trial.truth[rows])
    return _solve_known(trial, labels, solve(replace(trial.problem, labels=labels)).labels)


def by_suggested_labels(trial: Trial) -> Tensor:
    """Those suggested images that are of no class are labelled so."""
    budget = LABELS_A_CLASS * (len(trial.weight) + 1)
    solution, labels = label_in_rounds(trial, solve(trial.problem), no_mistakes(budget))
    return _solve_known(trial, labels, solution.labels)


def _solve_known(trial: Trial, labels: Tensor, answers: Tensor) -> Tensor:
    """As a run does, solve again without the images that the first `answers` set aside."""
    known = (answers < len(trial.weight)).nonzero().flatten()
    if not len(known):
        return answers
    problem = replace(trial.problem, labels=labels).select(known.tolist())
    return answers.index_put((known,), solve(problem).labels)


METHODS: dict[str, Callable[[Trial], Tensor]] = {
    "--unknown": by_search,
    "--expect-unknown": partial(by_search, expected=True),
    "the baseline": by_confidence,
    f"{LABELS_OF_NO_CLASS} labels of no class": by_labels_of_no_class,
    f"{LABELS_A_CLASS} suggested labels a class": by_suggested_labels,
}


def scores_of(method: Callable[[Trial], Tensor], trials: Sequence[Trial]) -> list[float]:
    """The means of the accuracy on known classes, the recall of the unknown, and the harmonic mean of those two."""
    scores = []
    for trial in trials:
        is_right = method(trial) == trial.truth
        is_unknown = trial.truth == len(trial.weight)
        both = percent(is_right[~is_unknown]), percent(is_right[is_unknown])
        scores.append((*both, float(harmonic_mean(both))))
    return [mean(column) for column in zip(*scores, strict=True)]


def _cell(scores: Sequence[float]) -> str:
    return "{:.0f}, {:.0f}, {:.1f}".format(*scores)


@torch.no_grad()
def main() -> None:
    arguments = parser_for(__doc__).parse_args()
    prepare_process()
    sets = load_sets(arguments)
    header("known accuracy, unknown recall, harmonic mean", *METHODS)
    table = []
    for whole in sets:
        trials = [withhold_names(whole, seed) for seed in arguments.seeds]
        table.append([scores_of(method, trials) for method in METHODS.values()])
        row(whole.domain, *map(_cell, table[-1]))
    row("mean", *map(_cell, torch.tensor(table).mean(dim=0).tolist()))

    header("rejected when all names are given", "--unknown", "the baseline")
    for whole in sets:
        row(whole.domain, *(percent(method(whole) == len(whole.weight)) for method in (by_search, by_confidence)))


if __name__ == "__main__":
    main()
