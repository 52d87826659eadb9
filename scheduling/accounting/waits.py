"""The classes in which waits are counted."""

from typing import NamedTuple


class Band(NamedTuple):
    """From `least` seconds up to, but without, `most`."""

    key: str
    label: str
    least: int
    most: int

    @property
    def column(self) -> str:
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
    return next(band for band in BANDS if seconds < band.most)
