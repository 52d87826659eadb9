"""Following a job's output from a page, at a cost that does not depend on its size."""

import codecs
from typing import NamedTuple

from django.contrib.auth.models import User

from scheduling.core.errors import RequestError
from scheduling.core.units import KB
from scheduling.dialects import DIALECTS
from scheduling.execution import output
from scheduling.models import Attempt, Job

TAIL_BYTES = 64 * KB


class Piece(NamedTuple):
    text: str = ""
    skipped: int = 0  # Bytes before the text that were passed over.
    offset: int | None = None  # Where to go on from.
    is_fresh: bool = False  # It replaces all that came before.
    more: bool = False
    note: str = ""


def streams(job: Job) -> dict[str, str]:
    """Their titles. A job that writes both to one file has just one."""
    spec = job.spec
    if spec.interactive or spec.imported:
        return {}
    is_apart = spec.stderr or DIALECTS[job.dialect].default_output(spec, "stderr")[0]
    return {"stdout": "Output"} | ({"stderr": "Errors"} if is_apart and not spec.join else {})


def follow(
    attempt: Attempt | None, stream: str, offset: int | None, is_over: bool, user: User
) -> Piece:
    """What has been written since `offset` or, with none, the end of what has been written."""
    if not attempt:
        note = "It did not run." if is_over else "It has not started yet."
        return Piece(is_fresh=True, more=not is_over, note=note)
    is_live = not attempt.ended_at
    try:
        start = -TAIL_BYTES if offset is None else offset
        excerpt = output.read(attempt, stream, start, TAIL_BYTES, user)
        if excerpt.size < start:  # The file has been begun again.
            return follow(attempt, stream, None, is_over, user)
        if excerpt.size - excerpt.offset > 2 * TAIL_BYTES:  # It writes faster than anyone reads.
            excerpt = output.read(attempt, stream, -TAIL_BYTES, TAIL_BYTES, user)
    except RequestError as refusal:
        return Piece(
            offset=offset, is_fresh=offset is None, more=is_live, note=f"Fairway {refusal}"
        )
    end = excerpt.offset + len(excerpt.data)
    more = is_live or end < excerpt.size
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return Piece(
        text=decoder.decode(excerpt.data, final=not more),
        skipped=max(excerpt.offset - (offset or 0), 0),
        offset=end - len(decoder.getstate()[0]),  # Half a character is read again.
        is_fresh=offset is None,
        more=more,
        note="" if excerpt.size else "Nothing so far." if more else "Nothing was written.",
    )
