"""Give the unfinished jobs their ages, without the time for which they are known to have been held."""

from django.db import migrations
from django.db.models import F, Max, OuterRef, Subquery
from django.db.models.functions import Coalesce, Greatest


def fill(apps, schema_editor):
    Job, Task = (apps.get_model("scheduling", name) for name in ("Job", "Task"))
    queued = Task.objects.filter(ended_at=None, state="queued")
    freed = queued.filter(job=OuterRef("pk")).values("job").annotate(at=Max("freed_at"))
    since = Greatest(F("submitted_at"), Coalesce(Subquery(freed.values("at")), F("submitted_at")))
    Job.objects.filter(ended_at=None, id__in=queued.values("job")).update(ageing_since=since)


class Migration(migrations.Migration):
    dependencies = [("scheduling", "0018_daily_charges_and_paid_reservations")]
    operations = [migrations.RunPython(fill)]
