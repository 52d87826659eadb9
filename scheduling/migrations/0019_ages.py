"""Give unfinished jobs their ages, and record which of the suspended ones an admin suspended."""

from django.db import migrations
from django.db.models import F, Max, OuterRef, Subquery
from django.db.models.functions import Coalesce, Greatest


def fill(apps, schema_editor):
    Job, Task = (apps.get_model("scheduling", name) for name in ("Job", "Task"))
    queued = Task.objects.filter(ended_at=None, state="queued")
    freed = queued.filter(job=OuterRef("pk")).values("job").annotate(at=Max("freed_at"))
    since = Greatest(F("submitted_at"), Coalesce(Subquery(freed.values("at")), F("submitted_at")))
    Job.objects.filter(ended_at=None, id__in=queued.values("job")).update(ageing_since=since)


def find_admins_suspensions(apps, schema_editor):
    Attempt, Event = (apps.get_model("scheduling", name) for name in ("Attempt", "Event"))
    suspended = Attempt.objects.filter(ended_at=None, task__state="suspended")
    for attempt in suspended.filter(preempted=False, displaced=False).select_related("job__owner"):
        events = Event.objects.filter(job=attempt.job_id, attempt=attempt, kind="suspended")
        actor = events.order_by("id").values_list("actor", flat=True).last()
        if actor and actor.rpartition("@")[0] != attempt.job.owner.username:
            Attempt.objects.filter(pk=attempt.pk).update(suspended_by="admin")


class Migration(migrations.Migration):
    dependencies = [("scheduling", "0018_daily_charges_and_paid_reservations")]
    operations = [migrations.RunPython(fill), migrations.RunPython(find_admins_suspensions)]
