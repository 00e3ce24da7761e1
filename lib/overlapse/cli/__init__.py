"""The `overlapse` command.

Each module here with an `add` function adds its subcommands. An action imports what it needs only
when it runs, so that --help is quick.
"""
