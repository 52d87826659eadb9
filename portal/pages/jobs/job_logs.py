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


class OutputChunk(NamedTuple):
    """The next part of an output file, as job.js takes it."""

    text: str = ""
    skipped: int = 0  # How many bytes before the text were skipped.
    offset: int | None = None  # Where the next read starts.
    is_fresh: bool = False  # The text replaces all that the page has.
    more: bool = False  # The page should ask again.
    note: str = ""


def streams(job: Job) -> dict[str, str]:
    """Return the title of each output stream. A job that writes both to one file has just one."""
    spec = job.spec
    if spec.interactive or spec.imported:
        return {}
    if not spec.join and (spec.stderr or DIALECTS[job.dialect].default_output(spec, "stderr")[0]):
        return {"stdout": "Output", "stderr": "Errors"}
    return {"stdout": "Output"}


def follow(
    attempt: Attempt | None, stream: str, offset: int | None, is_over: bool, user: User
) -> OutputChunk:
    """Read what has been written since `offset` or, with no offset, the end of the file."""
    if not attempt:
        note = "It did not run." if is_over else "It has not started yet."
        return OutputChunk(is_fresh=True, more=not is_over, note=note)
    is_live = not attempt.ended_at
    try:
        start = -TAIL_BYTES if offset is None else offset
        excerpt = output.read(attempt, stream, start, TAIL_BYTES, user)
        if excerpt.size < start:  # The file has been truncated.
            return follow(attempt, stream, None, is_over, user)
        if excerpt.size - excerpt.offset > 2 * TAIL_BYTES:  # The page is too far behind.
            excerpt = output.read(attempt, stream, -TAIL_BYTES, TAIL_BYTES, user)
    except RequestError as refusal:
        return OutputChunk(
            offset=offset, is_fresh=offset is None, more=is_live, note=f"Fairway {refusal}"
        )
    end = excerpt.offset + len(excerpt.data)
    more = is_live or end < excerpt.size
    note = ""
    if not excerpt.size:
        note = "Nothing so far." if more else "Nothing was written."
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return OutputChunk(
        text=decoder.decode(excerpt.data, final=not more),
        skipped=max(excerpt.offset - (offset or 0), 0),
        offset=end - len(decoder.getstate()[0]),  # Half a character is read again.
        is_fresh=offset is None,
        more=more,
        note=note,
    )
