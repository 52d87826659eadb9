"""A project's usage as CSV, which both spreadsheets and programs read correctly."""

import csv
import io
from collections.abc import Iterator

from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header

from scheduling.accounting.reports import JobRow, UsageQuery, job_rows

CHUNK_CHARACTERS = 1 << 16


def _escape_formula(cell: object) -> object:
    """Prefix text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def _chunks(query: UsageQuery) -> Iterator[str]:
    buffer = io.StringIO()
    buffer.write("\ufeff")  # Excel reads UTF-8 only after this mark.
    writer = csv.writer(buffer)
    writer.writerow(JobRow._fields)
    for row in job_rows(query):
        writer.writerow(map(_escape_formula, row))
        if buffer.tell() > CHUNK_CHARACTERS:
            yield buffer.getvalue()
            buffer.seek(0)
            buffer.truncate()
    yield buffer.getvalue()


def response(query: UsageQuery) -> StreamingHttpResponse:
    """Stream a row for each job that the query covers, as a download."""
    name = "_".join(str(part) for part in (query.project, query.since, query.until) if part)
    headers = {"Content-Disposition": content_disposition_header(True, f"{name}_usage.csv") or ""}
    return StreamingHttpResponse(_chunks(query), "text/csv; charset=utf-8", headers=headers)
