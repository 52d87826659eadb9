"""Loads the file of environment variables that FAIRWAY_SETTINGS names."""

import os
import sys


def load() -> None:
    """Add the file's variables to the environment, or exit with a message if it is malformed.

    A variable that is already set keeps its value.
    """
    if not (path := os.environ.get("FAIRWAY_SETTINGS")):
        return
    from dotenv.parser import parse_stream

    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = list(parse_stream(file))
    except OSError as error:
        sys.exit(f"fairway: cannot read {path}: {error.strerror}")
    except UnicodeError:
        sys.exit(f"fairway: {path} is not UTF-8 text")
    variables = {}
    for line in lines:
        if line.error or (line.key and line.value is None) or "\0" in line.original.string:
            text = line.original.string  # It begins with the blank lines before it.
            number = line.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            sys.exit(f"fairway: {path}, line {number}: expected NAME=value")
        if line.key:
            is_ours = line.key.upper().startswith("FAIRWAY_")
            variables[line.key.upper() if is_ours else line.key] = line.value or ""
    for name, value in variables.items():
        os.environ.setdefault(name, value)
