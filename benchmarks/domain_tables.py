"""The tables of domains.py. Each has a column for each method."""

from collections.abc import Mapping, Sequence
from statistics import mean

from benchmarks.answers import Answer, Run
from benchmarks.left_out import SEARCHED, Constants
from benchmarks.printing import header, mean_and_worst, row, share
from benchmarks.trials import KINDS, LARGE_CHANGE, SMALL, WHOLE

HIGH_SCORE = 0.9


def print_accuracy(methods: Mapping[str, Sequence[Answer]]) -> None:
    columns = [_of_kind(answers, WHOLE) for answers in methods.values()]
    header("whole set", *methods)
    for answers in zip(*columns, strict=True):
        row(answers[0].trial.domain, *(answer.accuracy for answer in answers))
    row("mean", *(mean(answer.accuracy for answer in answers) for answers in columns))


def print_gains(methods: Mapping[str, Sequence[Answer]]) -> None:
    header("mean gain (worst)", *methods)
    for kind in KINDS:
        row(kind, *(mean_and_worst(_gains(answers, kind)) for answers in methods.values()))
    row(f"{SMALL}, as a share of the gain on {WHOLE}", *map(_small_share, methods.values()))
    losses = (share([answer.gain < -LARGE_CHANGE for answer in answers]) for answers in methods.values())
    row(f"trials that lose over {LARGE_CHANGE}", *losses)


def print_scores(methods: Mapping[str, Sequence[Answer]]) -> None:
    columns = [_of_kind(answers, WHOLE) for answers in methods.values()]
    header(f"right, of those that score from {HIGH_SCORE}", *methods)
    for answers in zip(*columns, strict=True):
        row(answers[0].trial.domain, *(share(_right_of_high_scores(answer)) for answer in answers))
    is_high = ([score >= HIGH_SCORE for answer in answers for score in answer.scores.tolist()] for answers in columns)
    row("images that score so high", *map(share, is_high))
    errors = (mean(abs(100 * float(each.scores.mean()) - each.accuracy) for each in own) for own in methods.values())
    row("error of the mean score as an estimate, all trials", *errors)


def print_estimates(methods: Mapping[str, Sequence[Run]]) -> None:
    header("accuracy, and its estimate", *methods)
    for runs in zip(*(_of_kind(runs, WHOLE) for runs in methods.values()), strict=True):
        row(runs[0].trial.domain, *map(_described, runs))
    for title, columns in {
        "all trials": list(methods.values()),
        WHOLE: [_of_kind(runs, WHOLE) for runs in methods.values()],
    }.items():
        row(f"{title}: mean error", *(mean(abs(run.estimate.value - run.accuracy) for run in runs) for runs in columns))
        row(f"{title}: mean width", *(mean(run.estimate.high - run.estimate.low for run in runs) for runs in columns))
        covered = ([run.estimate.low <= run.accuracy <= run.estimate.high for run in runs] for runs in columns)
        row(f"{title}: the range holds the truth", *map(share, covered))


def print_verdicts(methods: Mapping[str, Sequence[Run]]) -> None:
    """The gains here are the solver's, before any fall back to zero-shot."""
    columns = [[(run.verdict, run.trial.gain(run.solution.labels)) for run in runs] for runs in methods.values()]
    header("verdict", *methods)
    for word, sign, changes in (("helped", 1, "gains"), ("hurt", -1, "losses")):
        is_true = ([sign * gain > 0 for said, gain in column if said == word] for column in columns)
        is_said = ([said == word for said, gain in column if sign * gain > LARGE_CHANGE] for column in columns)
        row(f'"{word}" is true', *map(share, is_true))
        row(f'"{word}" is said of {changes} above {LARGE_CHANGE}', *map(share, is_said))
    row('"unclear" was a gain', *(share([gain > 0 for said, gain in each if said == "unclear"]) for each in columns))


def print_constants(choices: Mapping[str, Constants]) -> None:
    header("left out", *SEARCHED, "calibration weights", "bias", "half width", "helped")
    for domain, constants in choices.items():
        calibration = constants.solver.calibration
        weights = (getattr(constants.solver.solver, name) for name in SEARCHED)
        others = calibration.bias, calibration.range_half_width, constants.verdict.helped
        row(domain, *weights, calibration.weights, *map(str, others))


def _of_kind[AnyAnswer: Answer](answers: Sequence[AnyAnswer], kind: str) -> list[AnyAnswer]:
    return [answer for answer in answers if answer.trial.kind == kind]


def _gains(answers: Sequence[Answer], kind: str) -> list[float]:
    return [answer.gain for answer in _of_kind(answers, kind)]


def _small_share(answers: Sequence[Answer]) -> str:
    whole = mean(_gains(answers, WHOLE))
    return f"{mean(_gains(answers, SMALL)) / whole:.2f}" if whole > 0 else ""


def _right_of_high_scores(answer: Answer) -> list[bool]:
    return (answer.labels == answer.trial.truth)[answer.scores >= HIGH_SCORE].tolist()


def _described(run: Run) -> str:
    estimate = run.estimate
    return f"{run.accuracy:.0f}: {estimate.value:.0f} ({estimate.low:.0f} to {estimate.high:.0f}), {run.verdict}"
