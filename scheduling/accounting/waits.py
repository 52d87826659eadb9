"""The bands of the histogram of how long tasks waited to start."""

from typing import NamedTuple


class Band(NamedTuple):
    """A range of waiting times, which includes its minimum but not its maximum."""

    key: str  # Part of a column's name, and a value in the ledger page's URL.
    label: str
    min_seconds: int
    max_seconds: int

    @property
    def column(self) -> str:
        """The field of `Usage` that counts the waits in this band."""
        return f"waits_{self.key}"


BANDS = (
    Band("minute", "under a minute", 0, 60),
    Band("quarter", "1 to 15 minutes", 60, 900),
    Band("hour", "15 minutes to an hour", 900, 3600),
    Band("shift", "1 to 6 hours", 3600, 21600),
    Band("day", "6 hours to a day", 21600, 86400),
    Band("longer", "over a day", 86400, 2**62),
)


def band_of(seconds: int) -> Band:
    """Return the band that a wait of this length is counted in."""
    return next(band for band in BANDS if seconds < band.max_seconds)
