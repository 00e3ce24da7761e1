"""The `overlapse` command.

Each module listed in _main.py adds its subcommands. An action imports what it needs only when it
runs, so that --help is quick.
"""
