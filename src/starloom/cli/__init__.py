"""The `starloom` command. `run` has to start fast, so the other commands load only on demand."""

import sys
from typing import TYPE_CHECKING


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        from starloom.cli.run import run

        run(sys.argv[2:])
    else:
        from starloom.cli.commands import app
        from starloom.cli.output import BAD_INPUT, note
        from starloom.extras import MissingExtraError, naming_the_extra

        try:
            with naming_the_extra():
                app(prog_name="starloom")
        except MissingExtraError as error:
            note(str(error), "Error")
            sys.exit(BAD_INPUT)


if TYPE_CHECKING:
    from starloom.cli.commands import app as app
else:

    def __getattr__(name: str) -> object:
        if name != "app":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from starloom.cli.commands import app

        return app
