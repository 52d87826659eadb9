"""A project's use as CSV that a spreadsheet opens rightly, and that programs can read."""

import csv
import io
from collections.abc import Iterator

from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header

from scheduling.accounting.reports import JobRow, UsageQuery, job_rows

CHUNK_CHARACTERS = 1 << 16


def _text(cell: object) -> object:
    """A spreadsheet would take these for formulas."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def _chunks(extract: UsageQuery) -> Iterator[str]:
    buffer = io.StringIO()
    buffer.write("\ufeff")  # Excel reads UTF-8 only after this mark.
    writer = csv.writer(buffer)
    writer.writerow(JobRow._fields)
    for row in job_rows(extract):
        writer.writerow(map(_text, row))
        if buffer.tell() > CHUNK_CHARACTERS:
            yield buffer.getvalue()
            buffer.seek(0)
            buffer.truncate()
    yield buffer.getvalue()


def response(extract: UsageQuery) -> StreamingHttpResponse:
    name = "_".join(map(str, filter(None, (extract.project, extract.since, extract.until))))
    headers = {"Content-Disposition": content_disposition_header(True, f"{name}_usage.csv") or ""}
    return StreamingHttpResponse(_chunks(extract), "text/csv; charset=utf-8", headers=headers)
