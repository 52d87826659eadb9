"""The middleware that makes a form act only once, even if it is sent twice.

`{% csrf_token %}` gives each form a random id (see template_filters.py). Before the view runs, a
`SentForm` row is inserted for the user, the id and the content. Its unique index admits one request
among all web processes, and a repeat waits for that request's response. If the form did not act,
the row is removed again. So a form acts again if it was changed, was refused or is a new one, and
always if it has no id.

Only a double click gets the first response again. A later repeat gets a notice, since the first
response may no longer be true. A cookie tells a double click from a quick Back: a browser that
dropped the first response did not store its cookie.

A view has acted if it redirects with no error message, or passes its response to `mark_acted`.
"""

import base64
import hashlib
import json
import time
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from django.conf import settings
from django.contrib import messages
from django.db import IntegrityError, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.shortcuts import render
from django.utils import timezone
from django.utils.crypto import salted_hmac
from django.utils.deprecation import MiddlewareMixin
from django.utils.safestring import SafeData, mark_safe

from scheduling.forms.form_merging import BASELINE, SAVED_BEFORE
from scheduling.models import SentForm

FORM_ID = "form_id"
WAIT_SECONDS = 45
DOUBLE_CLICK = timedelta(seconds=3)  # A repeat that comes later is not a double click.
# The number of the last form whose answer the browser has received.
ANSWERED_COOKIE = f"{settings.SESSION_COOKIE_NAME}_answered"
_FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")
# These fields may differ if the browser fetched the page again, although the user changed nothing.
_NOT_CONTENT = ("csrfmiddlewaretoken", "key", SAVED_BEFORE)


def mark_acted(response: HttpResponse) -> HttpResponse:
    """Mark that a view has acted, although it answers with a page and not a redirect."""
    vars(response)["has_acted"] = True
    return response


def _form_content(request: HttpRequest) -> str:
    """Return the URL, fields and uploaded files of a form as one text."""
    values = [
        (name, texts)
        for name, texts in sorted(request.POST.lists())
        if name not in _NOT_CONTENT and not name.startswith("initial-")
    ]
    for name, files in sorted(request.FILES.lists()):
        for file in files:
            digest = hashlib.sha256()
            for chunk in file.chunks():
                digest.update(chunk)
            file.seek(0)
            values.append((name, [str(file.name), digest.hexdigest()]))
    return json.dumps([request.get_full_path(), values])


def _queued_messages(request: Any) -> list[Any]:
    """Return the messages that this request has added.

    Django has no public way to read them without using them up.
    """
    return list(request._messages._queued_messages)


class _FormSubmission:
    """One request that sends a form. What it stores is encrypted with a key made from the form's
    id."""

    def __init__(self, request: HttpRequest) -> None:
        self.request = request
        self.user = request.user.pk
        form = json.dumps([self.user, request.POST[FORM_ID]])
        self.form_digest = salted_hmac("form", form, algorithm="sha256").hexdigest()
        self.digest = salted_hmac(
            "sent", form + _form_content(request), algorithm="sha256"
        ).hexdigest()
        key = salted_hmac("form key", form, algorithm="sha256").digest()
        self._cipher = Fernet(base64.urlsafe_b64encode(key))
        self._rows = SentForm.objects.filter(digest=self.digest)

    def _encrypt(self, value: Any) -> str:
        return self._cipher.encrypt(zlib.compress(json.dumps(value).encode())).decode()

    def _decrypt(self, text: str, seconds: int | None = None) -> Any:
        try:
            return json.loads(zlib.decompress(self._cipher.decrypt(text, seconds)))
        except InvalidToken:  # The text is empty, or too old.
            return None

    def begin(self) -> HttpResponse | None:
        """Return the response to a repeat, or None if this request is the one to act."""
        has_waited = False
        while True:
            first = self._rows.first()
            if not first:
                try:
                    with transaction.atomic():
                        row = self._rows.create(digest=self.digest, form_digest=self.form_digest)
                except IntegrityError:  # Another request has just inserted it.
                    continue
                self._row_id = row.pk
                self._add_last_saved()
                return None
            if first.location is not None:
                if has_waited or self._is_double_click(first):
                    return self._replay_response(first)
                messages.info(
                    self.request, "You had sent this already, so nothing was done this time."
                )
                return HttpResponseRedirect(first.location)
            if timezone.now() - first.sent_at > timedelta(seconds=WAIT_SECONDS):
                return render(self.request, "unanswered.html", status=409)
            has_waited = True
            time.sleep(0.05)

    def _is_double_click(self, first: SentForm) -> bool:
        try:
            was_received = int(self.request.COOKIES.get(ANSWERED_COOKIE, "")) >= first.pk
        except ValueError:
            was_received = False
        return not was_received and timezone.now() - first.sent_at <= DOUBLE_CLICK

    def _add_last_saved(self) -> None:
        """Add what this same page last saved to the POST, for form_merging.py.

        After Back, the page's baseline is older than what its user has already saved from it.
        """
        data = self.request.POST
        if BASELINE not in data:
            return
        earlier = SentForm.objects.filter(form_digest=self.form_digest).exclude(content="")
        last = earlier.order_by("pk").last()
        saved = self._decrypt(last.content) if last else None
        if saved and QueryDict(saved).get(BASELINE) == data[BASELINE]:
            changed = data.copy()
            changed[SAVED_BEFORE] = saved
            self.request.POST = changed  # type: ignore[assignment]

    def _has_acted(self, response: HttpResponse) -> bool:
        if self.request.user.pk != self.user:  # Signing in or out must set its cookies each time.
            return False
        if isinstance(response, HttpResponseRedirect):
            is_refused = any(
                message.level >= messages.ERROR for message in _queued_messages(self.request)
            )
            return not (is_refused or response.url.startswith(f"{settings.LOGIN_URL}?"))
        closes_popup = "popup_response_data" in (getattr(response, "context_data", None) or {})
        return closes_popup or hasattr(response, "has_acted")

    def finish(self, response: HttpResponse) -> None:
        """Store the response for any repeat or, if the form did not act, remove the row."""
        if not self._has_acted(response):
            self._rows.delete()
            return
        notices = [
            (message.level, str(message.message), isinstance(message.message, SafeData))
            for message in _queued_messages(self.request)
        ]
        location = response.get("Location")
        data = self.request.POST.copy()
        data.pop(SAVED_BEFORE, None)
        self._rows.update(
            location=location or self.request.get_full_path(),
            answer=self._encrypt([notices, None if location else response.text]),
            content=self._encrypt(data.urlencode()) if BASELINE in data else "",
        )
        response.set_cookie(
            ANSWERED_COOKIE,
            str(self._row_id),
            max_age=2 * WAIT_SECONDS,
            secure=settings.SESSION_COOKIE_SECURE,
            httponly=True,
            samesite="Lax",
        )
        if BASELINE in data:  # An edit that was changed back and forth must be saved each time.
            edits = SentForm.objects.filter(form_digest=self.form_digest).exclude(content="")
            edits.exclude(digest=self.digest).delete()

    def _replay_response(self, first: SentForm) -> HttpResponse:
        seconds = int(SentForm.ANSWER_LIFETIME.total_seconds())
        notices, page = self._decrypt(first.answer, seconds) or ([], None)
        if page is not None:
            return HttpResponse(page, headers={"Cache-Control": "no-store"})
        # The browser has dropped the first answer, and with it the messages.
        unread: Any = messages.get_messages(self.request)
        known = [str(message.message) for message in unread._loaded_messages]
        for level, text, is_html in notices:
            if text not in known:
                messages.add_message(self.request, level, mark_safe(text) if is_html else text)
        return HttpResponseRedirect(str(first.location))


class IdempotencyMiddleware(MiddlewareMixin):
    """The middleware. It follows the CSRF check, so a forged request gets no stored response."""

    def process_view(self, request: HttpRequest, view: Callable[..., Any], *_: Any) -> Any:
        is_form = request.method == "POST" and request.content_type in _FORM_TYPES
        if not is_form or getattr(view, "csrf_exempt", False) or not request.POST.get(FORM_ID):
            return None
        submission = _FormSubmission(request)
        answer = submission.begin()
        if answer is None:
            vars(request)["form_submission"] = submission
        return answer

    def process_response(self, request: HttpRequest, response: HttpResponse) -> HttpResponse:
        if submission := vars(request).get("form_submission"):
            submission.finish(response)
        return response
