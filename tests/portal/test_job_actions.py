"""The registry of job actions: buttons against what the actions really do."""

import itertools

import pytest
from django.contrib.auth.models import User
from django.db import transaction
from django.utils import timezone

from nodes.models import Node
from portal.pages.jobs.job_page_context import JobPageContext
from scheduling.core.errors import RequestError
from scheduling.lifecycle import action_runner, control, job_actions
from scheduling.lifecycle.change_set import Actor
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Attempt, Job, Task, Token
from scheduling.sitefile import applying, schema
from tests.support import history


def act(job, action, user):
    actor = Actor(User.objects.get(username=user))
    assert not action_runner.perform(action, [Selection(job)], actor)[0].refusal


def start(job, *steps):
    history.ran(job, timezone.now(), None)
    Attempt.objects.filter(job=job).update(stdout="/dev/null")  # As an agent would report.
    for action, user in steps:
        act(job, action, user)


def preempt(job):
    start(job, (control.suspend(), "boss"))
    Attempt.objects.filter(job=job).update(suspended_by="", preempted=True)


SITUATIONS = {
    "queued": lambda job: None,
    "held": lambda job: act(job, control.hold(), "owner"),
    "held by an admin": lambda job: act(job, control.hold("s"), "boss"),
    "in error": lambda job: Task.objects.filter(job=job).update(state="error"),
    "running": start,
    "suspended": lambda job: start(job, (control.suspend(), "owner")),
    "suspended by an admin": lambda job: start(job, (control.suspend(), "boss")),
    "preempted": preempt,
    "being requeued": lambda job: start(job, (control.requeue(force=True), "owner")),
    "being cancelled": lambda job: start(job, (control.cancel(), "owner")),
    "completed": lambda job: history.ran(job, timezone.now(), 10),
    "failed": lambda job: history.ran(job, timezone.now(), 10, cause="memory"),
    "cancelled": lambda job: act(job, control.cancel(), "owner"),
}
SUSPENDED = {"suspended", "suspended by an admin", "preempted"}
EXITING = {"being requeued", "being cancelled"}
# The page leaves out these buttons although the action would work: it is seldom what is meant.
NOT_OFFERED = {
    "hold": {"running", "held by an admin", "in error", *SUSPENDED, *EXITING},
    "suspend": {"suspended", "preempted"},  # An admin's suspension would replace the present one.
    "requeue": {"failed", *SUSPENDED},  # For a failed job, "Run again" is rerun-failed.
    "migrate": SUSPENDED,
    "cancel": {"being requeued"},
}
# This button is shown although it is refused: the refusal says when the job will resume.
OFFERED_TO_EXPLAIN = {("resume", "preempted")}


def has_effect(job, verb, user, index):
    with transaction.atomic():
        try:
            changes = job_actions.perform(Job.objects.get(id=job), verb, user, index).changes
        except RequestError:
            changes = []
        transaction.set_rollback(True)
    return bool(changes)


@pytest.mark.slow
@pytest.mark.parametrize("situation", SITUATIONS)
def test_a_button_is_offered_exactly_where_its_action_works(as_, situation):
    second_node = {"name": "n02", "ssh": "fairway@127.0.0.1", "cpus": 4, "mem": "8GB"}
    applying.apply(schema.SiteFile.model_validate({"nodes": [second_node]}))
    Node.objects.update(connected=True)  # No loop runs, so nothing connects to them.
    users = User.objects.filter(username__in=("owner", "boss"))
    for options in ("", "--no-requeue", "--checkpoint=signal", "--checkpoint=signal -a 1-2"):
        job = history.submitted("owner", f"-t 5 {options}", timezone.now())
        SITUATIONS[situation](job)
        index = 1 if "-a" in options else None
        for user, verb in itertools.product(users, job_actions.BY_VERB):
            page = JobPageContext(Job.objects.get(id=job), user, index)
            buttons = page.task_buttons if index else page.job_buttons
            is_offered = verb in [button.verb for button in buttons]
            works = has_effect(job, verb, user, index)
            would_lose_work = verb == "migrate" and "--checkpoint" not in options
            case = (options, user.username, verb)
            if (verb, situation) in OFFERED_TO_EXPLAIN:
                assert is_offered and not works, case
            elif situation in NOT_OFFERED.get(verb, ()) or would_lose_work:
                assert not is_offered, case
            else:
                assert is_offered == works, case


@pytest.mark.parametrize(
    ("situation", "line", "state"),
    [
        ("queued", "scontrol hold", "held"),
        ("queued", "scontrol uhold", "held"),
        ("held", "scontrol release", "queued"),
        ("running", "scontrol suspend", "suspended"),
        ("running", "qsig -s suspend", "suspended"),
        ("suspended", "scontrol resume", "running"),
        ("suspended", "qsig -s resume", "running"),
        ("completed", "scontrol requeue", "queued"),
        ("completed", "scontrol requeuehold", "held"),
    ],
)
def test_commands_find_their_verbs_in_the_registry(as_, situation, line, state):
    job = history.submitted("owner", "-t 5", timezone.now())
    SITUATIONS[situation](job)
    history.command("owner", f"{line} {job}")
    assert Job.objects.get(id=job).state == state


@pytest.mark.parametrize(("form", "status"), [({}, 409), ({"nodes": "n01"}, 415)])
def test_migrate_takes_an_empty_multipart_form_and_refuses_a_filled_one(as_, client, form, status):
    job = history.submitted("owner", "-t 5", timezone.now())  # It is not running, hence 409.
    headers = {"Authorization": f"Bearer {Token.issue(User.objects.get(username='owner'))}"}
    assert client.post(f"/api/v1/jobs/{job}/migrate/", form, headers=headers).status_code == status


def test_an_action_for_staff_has_no_route_on_the_page_or_in_the_api(as_, api):
    job = history.submitted("owner", "-t 5", timezone.now())
    assert as_("owner").post(f"/jobs/{job}/force_cancel/").status_code == 404
    assert api("post", f"jobs/{job}/force_cancel/", user="owner").status_code == 404
    assert 'value="force_cancel"' in as_("boss").get("/admin/scheduling/job/").text
