"""An admin puts a job first, or lengthens it past the limits, and the audit log has it."""

import pytest
from auditlog.models import LogEntry

from scheduling.admin.audit_entries import changed_fields
from scheduling.config import cluster_config
from scheduling.lifecycle import resubmission
from tests.loop.test_charging import HOUR
from tests.support.history import command


def audited():
    entries = LogEntry.objects.filter(content_type__model="job").order_by("id")
    return [(entry.object_id, *field) for entry in entries for field in changed_fields(entry)]


@pytest.mark.parametrize("way", ["top", "priority", "API"])
def test_a_job_that_is_put_first_starts_next_and_takes_no_other_along(loop, api, as_, way):
    loop.apply(queues=[{"name": "favoured", "priority": 50_000}])
    running = loop.submit("-c 4 -t 10")
    loop.run_until_idle()
    older, chosen = loop.submit("-c 4 -t 10 -p favoured", "lead"), loop.submit("-c 4 -t 10")
    loop.run_until_idle()
    for line in (f"top {chosen}", f"update JobId={chosen} Priority=99999"):
        with pytest.raises(AssertionError, match="only an admin"):
            command("owner", f"scontrol {line}")
    if way == "API":
        assert api("post", f"jobs/{chosen}/top/", user="owner").status_code == 403
        assert api("post", f"jobs/{chosen}/top/").status_code == 200
    elif way == "top":
        command("boss", f"scontrol top {chosen}")
    else:
        command("boss", f"scontrol update JobId={chosen} Priority=99999")
        assert "Priority=99999 " in command("owner", f"scontrol show job {chosen}")
    loop.run_until_idle()
    pushy = loop.submit("-l ncpus=4,walltime=600 -p 1000", prefix="#PBS")
    loop.end(running)
    assert loop.states(chosen, older, pushy) == ["running", "queued", "queued"]
    loop.end(chosen)
    assert loop.states(older, pushy) == ["running", "queued"]
    assert [entry[:2] for entry in audited()] == [(chosen, "admin's points")]
    assert "admin&#x27;s points" in as_("boss").get("/admin/auditlog/logentry/").text


def test_an_urgent_queue_still_goes_before_it(loop):
    loop.apply(queues=[{"name": "now", "urgent": True}])
    chosen, urgent = loop.submit("-c 4 -t 10 -a 1-3"), loop.submit("-c 4 -t 10 -p now")
    with pytest.raises(AssertionError, match="share their priority"):
        command("boss", f"scontrol top {chosen}_2")
    command("boss", f"scontrol top {chosen}")
    assert loop.states(urgent, chosen) == ["running", "queued"]


@pytest.mark.parametrize("is_running", [False, True])
def test_only_an_admin_lengthens_a_job_past_its_queues_maximum(loop, is_running):
    loop.apply(queues=[{"name": "cpu", "max_walltime": "01:00:00", "min_walltime": "00:05:00"}])
    job = loop.submit("-t 60")
    if is_running:
        loop.advance(60)
    with pytest.raises(AssertionError, match="above the maximum"):
        command("owner", f"scontrol update JobId={job} TimeLimit=180")
    command("boss", f"scontrol update JobId={job} TimeLimit=180")
    command("owner", f"scontrol update JobId={job} JobName=renamed")
    for change in ("TimeLimit=181", "NumCPUs=4"):
        with pytest.raises(AssertionError, match="above the maximum"):
            command("owner", f"scontrol update JobId={job} {change}")
    loop.advance(2 * HOUR)
    assert loop.states(job) == ["running"]
    loop.advance(HOUR + 60)
    assert loop.states(job) == ["failed"]
    assert audited() == [(job, "walltime", "01:00:00", "03:00:00")]


def test_a_copy_of_the_job_has_neither(loop):
    loop.apply(queues=[{"name": "cpu", "max_walltime": "01:00:00"}])
    job_id = loop.submit("-t 60")
    command("boss", f"scontrol update JobId={job_id} TimeLimit=UNLIMITED Priority=5000")
    job = loop.job(job_id)
    assert (job.walltime_seconds, job.spec.admin_points) == (None, 5000)
    spec = resubmission.as_submitted(job, job.owner, cluster_config.current()).spec
    assert (spec.admin_points, spec.walltime_is_granted) == (0, False)


def test_the_leave_covers_a_qos_and_outlasts_a_requeue(loop):
    loop.apply(qos=[{"name": "brief", "max_walltime": "00:30:00"}, {"name": "other"}])
    job = loop.submit("--qos brief -t 30")
    loop.advance(60)
    command("boss", f"scontrol update JobId={job} TimeLimit+=90")
    loop.advance(HOUR)
    loop.end(job, exit_code=1)
    command("owner", f"scontrol requeue {job}")
    loop.advance(HOUR)
    assert loop.states(job) == ["running"]
