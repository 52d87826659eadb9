#!/usr/bin/env python3
"""The same as the `fairway` command, from a checkout."""

from portal.cli import main

if __name__ == "__main__":
    main()
