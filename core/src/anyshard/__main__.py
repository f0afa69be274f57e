"""The `anyshard` command."""

import sys


def main() -> None:
    try:
        from anyshard._cli.commands import app
    except ModuleNotFoundError as error:
        if error.name not in ("typer", "rich"):
            raise
        sys.exit("The anyshard command needs the extra `cli`: pip install './core[cli]'.")
    app(prog_name="anyshard")


if __name__ == "__main__":
    main()
