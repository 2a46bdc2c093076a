"""strop export"""

from dataclasses import asdict
from typing import Any

import strop
from strop.cli.command import Command
from strop.job.shipping import Exporting


def _show(result: dict[str, Any]) -> None:
    from strop.corpus.progress import printable

    print(*map(printable, result["summary"]), sep="\n")


COMMAND = Command(
    name="export",
    summary="merge a run into a checkpoint or a GGUF file, and check the result",
    settings={"export": Exporting},
    positional=("run",),
    run=lambda asked: strop.export(**asdict(asked)),
    show=_show,
    failed=lambda result: not result["passed"],
)
