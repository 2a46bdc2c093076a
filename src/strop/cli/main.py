"""The entry point: picks the command, prints its result, and turns failures into exit statuses."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module

import strop
from strop.cli.command import Command, parse
from strop.job import RunError, UserError
from strop.job.errors import Interrupted, suggestion

JSON_FORMAT = 1


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(*(sys.argv[1:] if arguments is None else arguments))
    except (UserError, RunError) as error:
        print(f"strop: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as interrupt:
        print(f"strop: {str(interrupt) or 'interrupted'}", file=sys.stderr)
        return 128 + interrupt.signal if isinstance(interrupt, Interrupted) else 130


def _dispatch(name: str = "--help", *arguments: str) -> int:
    if name in ("-h", "--help"):
        listing = "\n".join(f"  {each:<10}{_command(each).summary}" for each in strop._COMMANDS)
        print(f"usage: strop COMMAND ...\n\n{listing}\n\n`strop COMMAND --help` lists a command's options.")
        return 0
    if name == "--version":
        print(f"strop {strop.__version__}")
        return 0
    if name not in strop._COMMANDS:
        raise UserError(f"unknown command {name}.{suggestion(name, strop._COMMANDS) or ' See `strop --help`.'}")

    command = _command(name)
    settings, as_json = parse(command, arguments)
    # Libraries print as they please; with --json, standard output holds the result alone.
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = command.run(*settings)
    if as_json:
        print(json.dumps({"format": JSON_FORMAT} | result, allow_nan=False))
    else:
        command.show(result)
    return int(command.failed(result))


def _command(name: str) -> Command:
    return import_module(f"strop.cli.{name}").COMMAND
