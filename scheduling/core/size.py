"""The size of a job, in the resources that charges and limits are based on."""

from typing import NamedTuple


class Size(NamedTuple):
    """What one task holds on all of its nodes together."""

    cores: int
    mem_bytes: int = 0
    gpus: int = 0
