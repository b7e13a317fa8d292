"""What captions add to the default, on whole sets and seeded subsets of them.

    python -m benchmarks.with_captions FEATURES --data DATA --sets SET ... [--model clip]

feature_files.py describes FEATURES and DATA. A set's captions are DATA/captions/<set>.*.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.answers import run_default
from benchmarks.feature_files import SHORT_NAMES, load_sets, parser_for
from benchmarks.printing import header, mean_and_worst, row
from benchmarks.trials import KINDS, Trial, with_subsets
from sffda.cli.process import prepare_process
from sffda.data.sources import load_target
from sffda.features.extraction import with_captions
from sffda.hub.loading import load_backbone


def captioned(whole: Trial, data: Path, model: Any) -> Trial:
    target = load_target(data / whole.domain, captions=next((data / "captions").glob(f"{whole.domain}.*")))
    captions = dict(zip(target.file_names, target.captions, strict=True))
    return replace(whole, features=with_captions(whole.features, model, list(map(captions.get, whole.features.ids))))


@torch.no_grad()
def main() -> None:
    arguments = parser_for(__doc__).parse_args()
    prepare_process()
    name = SHORT_NAMES.get(arguments.model, arguments.model)
    model = load_backbone(name, ["a", "b"], [["a"], ["b"]], torch.device("cpu"))
    header("set", "without captions", "with them", "used", *KINDS[1:])
    for whole in load_sets(arguments):
        versions = whole, captioned(whole, arguments.data, model)
        pairs = list(zip(*(map(run_default, with_subsets([each], arguments.seeds)) for each in versions), strict=True))
        changes = [[ours.gain - plain.gain for plain, ours in pairs if ours.trial.kind == kind] for kind in KINDS[1:]]
        plain, ours = pairs[0]
        used = "yes" if ours.solution.used_captions else "no"
        row(whole.domain, plain.accuracy, ours.accuracy, used, *map(mean_and_worst, changes))


if __name__ == "__main__":
    main()
