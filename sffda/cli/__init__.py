"""The `sffda` command. Nothing here imports torch until the arguments have been accepted."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from sffda.cli.parser import build_parser
from sffda.errors import UserError


def main(argv: Sequence[str] | None = None, **defaults: Any) -> None:
    """Run a command. `defaults` are a recipe's own, below the flags and the config file."""
    try:
        words = list(sys.argv[1:] if argv is None else argv)
        arguments = vars(build_parser(words).parse_args(words))
        arguments.pop("command")(**arguments, **({"defaults": defaults} if defaults else {}))
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        sys.exit(f"sffda: {error}")
    except KeyboardInterrupt:
        print("sffda: interrupted.", file=sys.stderr)
        sys.exit(130)
