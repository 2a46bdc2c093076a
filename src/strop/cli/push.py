"""strop push"""

from dataclasses import dataclass

import strop
from strop.cli.command import Command
from strop.job.settings import Settings, option


@dataclass(frozen=True)
class Pushing(Settings):
    run: str = option(help="a run's folder")
    repo: str = option(help="a Hub repository, as OWNER/NAME; it is made if it is new")
    public: bool = option(False, help="let everyone see it")


COMMAND = Command(
    name="push",
    summary="upload a run to the Hugging Face Hub, privately",
    settings={"where to": Pushing},
    positional=("run", "repo"),
    run=lambda asked: strop.push(asked.run, asked.repo, public=asked.public),
    show=lambda result: print(f"pushed {len(result['files'])} files to {result['repo']}"),
)
