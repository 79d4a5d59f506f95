"""The two ways in which Deepy addresses its user outside of progress reports."""

import os
import sys


class UserError(Exception):
    """A mistake that the user can fix. Shown without a traceback, so it names the cause and the remedy."""


def notice(text: str) -> None:
    """Tell the user something that does not stop the command. Only the first rank speaks."""
    if os.environ.get("RANK", "0") == "0":
        print(f"note: {text}", file=sys.stderr, flush=True)
