"""The site's submit filter: one Python function that may change, warn about or refuse a request.

job_view.py     what the function sees of a request, and what its changes do
workers.py      the processes in which it runs, so that no fault of it harms another request
runner.py       the program of those processes
"""

import logging
from typing import Literal

from django.contrib.auth.models import User

from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.core.jobspec import Submission
from scheduling.dialects import parsing
from scheduling.lifecycle.submit_filter import job_view, workers
from scheduling.models import Site

Purpose = Literal["submit", "preview", "alter"]
MAX_MESSAGE_LENGTH = 2000
logger = logging.getLogger(__name__)


def apply(submission: Submission, owner: User, site: Site, purpose: Purpose) -> None:
    """Pass each component through the site's filter, if it has one. Raises `RequestError`."""
    if not site.submit_filter:
        return
    for offset, component in enumerate(submission.components):
        facts = job_view.facts(component, owner) | {"action": purpose, "component": offset}
        question = {"facts": facts, "fields": job_view.fields(component, purpose == "alter")}
        try:
            answer = workers.ask(
                site.submit_filter, question, site.submit_filter_time_limit_seconds
            )
            if "refusal" in answer:
                raise RequestError(ErrorCode.FILTER, _shown(answer["refusal"]))
            job_view.change(component, answer["changes"])
        except (workers.FilterError, ValueError) as error:
            logger.error("the submit filter failed: %s", error, extra={"user": owner.username})
            message = "the site's submit filter failed on this request; its log tells an admin why"
            raise RequestError(ErrorCode.FILTER, message) from None
        component.warnings += map(_shown, answer["warnings"])
        parsing.check_submission(component)


def _shown(message: str) -> str:
    return printable(" ".join(message[:MAX_MESSAGE_LENGTH].split())) or "the site refuses it"
