"""strop report"""

from dataclasses import dataclass

import strop
from strop.cli.command import Command
from strop.job.settings import Settings, option


@dataclass(frozen=True)
class Page(Settings):
    runs: tuple[str, ...] = option(help="folders of runs or comparisons, and records of strop bench")
    out: str = option("report.html", help="the HTML file to write")


COMMAND = Command(
    name="report",
    summary="write one HTML page of runs, comparisons and benchmarks",
    settings={"page": Page},
    positional=("runs",),
    run=lambda page: strop.report(page.runs, page.out),
    show=lambda result: print(f"saved in {result['out']}"),
)
