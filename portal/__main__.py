"""Makes `python -m portal` run the `fairway` command."""

from portal.cli import main

main()
