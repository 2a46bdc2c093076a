"""What the scripts here share: they read flags and recipes as strop's commands do."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from strop.cli.command import Command, parse
from strop.job import RunError, UserError


def main(
    function: Callable[..., Any], groups: Mapping[str, type], positional: Sequence[str] = ("model", "data")
) -> None:
    """Call `function` with the settings of each group."""
    module = sys.modules[function.__module__]
    command = Command(function.__name__, (module.__doc__ or "").splitlines()[0], groups, positional, dict, print)
    try:
        function(*parse(command, sys.argv[1:])[0])
    except (UserError, RunError) as error:
        sys.exit(str(error))
