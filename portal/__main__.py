"""`python -m portal` is `fairway`."""

from portal.cli import main

main()
