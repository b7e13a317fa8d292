"""Copy a run's card into model_cards/: python -m benchmarks.cards RUN CARD

The card's command reads the run.yaml beside it. Here it has none, so the command gets the options as flags.
"""

import shlex
import sys
from pathlib import Path

from sffda.config.options import flag
from sffda.config.settings import Settings

GIVEN_BY_THE_CARD = {"data", "captions", "source_model", "output"}


def flags(run: Path) -> str:
    """Those of the run's options that differ from its method's defaults."""
    asked = Settings.gather({}, run / "run.yaml").as_dict()
    defaults = Settings.gather({name: asked[name] for name in ("data", "method", "source_model")}).as_dict()
    defaults["method"] = "auto"
    words = []
    for name, value in asked.items():
        if name not in GIVEN_BY_THE_CARD and value is not None and value != defaults.get(name):
            words += [word for each in (value if isinstance(value, list) else [value]) for word in (flag(name), each)]
    return shlex.join(map(str, words))


if __name__ == "__main__":
    run, card = map(Path, sys.argv[1:])
    card.write_text((run / "README.md").read_text("utf-8").replace("--config run.yaml", flags(run)), "utf-8")
