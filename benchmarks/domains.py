"""The default without labels or captions, on whole sets and seeded subsets of them.

    python -m benchmarks.domains FEATURES [--data DATA] [--old-release DIR] [--also BACKBONE ...] [--quick]

feature_files.py describes FEATURES and DATA.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import domain_tables
from benchmarks.answers import Answer, Run, run_default, run_old_release, zero_shot
from benchmarks.extremes import print_extremes
from benchmarks.feature_files import load_sets, parser_for
from benchmarks.left_out import choose_constants, run_again, search_grid
from benchmarks.transclip import transclip
from benchmarks.trials import Trial, with_subsets
from benchmarks.unseen import print_unseen
from sffda.cli.process import prepare_process


def one_view(trial: Trial) -> Trial:
    return replace(trial, features=replace(trial.features, views={"backbone": trial.features.images}))


def leave_domains_out(runs: Sequence[Run]) -> list[Run]:
    grid = search_grid(runs)
    domains = dict.fromkeys(run.trial.domain for run in runs)
    choices = {domain: choose_constants(grid, without=domain) for domain in domains}
    domain_tables.print_constants(choices | {"none": choose_constants(grid, without=None)})
    return [run_again(run, choices[run.trial.domain]) for run in runs]


@torch.no_grad()
def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--old-release", type=Path, metavar="DIR", help="a checkout of release 0.3.0, to compare with")
    parser.add_argument("--quick", action="store_true", help="only the default, and 0.3.0 if it is given")
    parser.add_argument("--also", nargs="+", default=[], help="more backbones, which share one choice of constants")
    arguments = parser.parse_args()
    prepare_process()
    sets = {backbone: load_sets(arguments, backbone) for backbone in (arguments.model, *arguments.also)}
    trials = [trial for each in sets.values() for trial in with_subsets(each, arguments.seeds)]
    runs = {"the default": [run_default(trial) for trial in trials]}
    if not arguments.quick and len({trial.domain for trial in trials}) > 1:
        runs["left out"] = leave_domains_out(runs["the default"])

    for backbone, own_sets in sets.items():
        own_runs = {name: [run for run in each if run.trial.backbone == backbone] for name, each in runs.items()}
        print(f"\n{backbone} and {arguments.second_model}: {len(own_sets)} sets, {len(own_runs['the default'])} trials")
        in_full = backbone == arguments.model and not arguments.quick
        print_tables(own_runs, arguments.old_release, in_full)
        if in_full:
            print_extremes(own_sets, arguments.seeds)
            print_unseen(own_sets, arguments.seeds)


def print_tables(runs: Mapping[str, Sequence[Run]], old_release: Path | None, in_full: bool) -> None:
    trials = [run.trial for run in runs["the default"]]
    others: dict[str, Sequence[Answer]] = {}
    if old_release:
        others["0.3.0"] = run_old_release(old_release, trials)
    if in_full:
        others["TransCLIP"] = [Answer(trial, transclip(trial.features.images, trial.zero_shot)) for trial in trials]
    if in_full and "second" in trials[0].features.views:
        others["one view"] = [run_default(one_view(trial)) for trial in trials]

    everything = {"zero-shot": [zero_shot(trial) for trial in trials], **others, **runs}
    domain_tables.print_accuracy(everything)
    domain_tables.print_gains({**others, **runs})
    domain_tables.print_scores(everything)
    domain_tables.print_estimates(runs)
    domain_tables.print_verdicts(runs)


if __name__ == "__main__":
    main()
