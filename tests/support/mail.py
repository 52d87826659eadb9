"""Sending mail in the test's own thread."""

from scheduling.mail import outbox


def send_due_mail():
    for key in outbox.fairness_keys():
        outbox.send_due(key, lambda: False)
