"""Errors that the user can act on."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake in the input. The message is one line that names the cause and the fix."""


class CollapseError(UserError):
    """Training destroyed the classifier."""


def examples(values: Iterable[object], limit: int = 3) -> str:
    """The first few values, quoted for a message."""
    shown = [repr(str(value)) for value in values]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit} more" if len(shown) > limit else "")


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    """The fix for a mistyped word."""
    close = get_close_matches(word, list(known), n=1)
    return f"Did you mean {close[0]!r}?" if close else otherwise


def first_line(error: BaseException) -> str:
    """Another library's message, cut to fit into one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
