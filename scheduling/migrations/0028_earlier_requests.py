"""Mark each replaced request of a job with its last attempt, and not with a time.

The clock may step back, so a time does not say which attempts came before the change.
"""

import json

from django.db import migrations


def replace_times(apps, schema_editor):
    jobs = apps.get_model("scheduling", "Job").objects
    attempts = apps.get_model("scheduling", "Attempt").objects
    changed = jobs.filter(spec_json__contains='"earlier": [[')
    for pk in list(changed.values_list("id", flat=True)):
        job = jobs.filter(id=pk)
        dispatches = list(attempts.filter(job=pk).values_list("id", "dispatched_at"))
        try:
            spec = json.loads(job.values_list("spec_json", flat=True).get())
            for entry in spec["earlier"]:
                before = (attempt_id for attempt_id, at in dispatches if at.timestamp() <= entry[0])
                entry[0] = max(before, default=0)
        except (ValueError, LookupError, TypeError):  # A damaged spec stays as it is.
            continue
        job.update(spec_json=json.dumps(spec))


class Migration(migrations.Migration):
    dependencies = [("scheduling", "0027_mail_by_user")]
    operations = [migrations.RunPython(replace_times, migrations.RunPython.noop)]
