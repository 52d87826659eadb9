"""The django-q2 tasks that run every minute, outside the loop. Add a new one to `TASKS`.

The one other periodic task, the LDAP sync, is scheduled by portal/sign_on/directory_sync.py. This
module uses only django-q2's public `Schedule` model. qcluster.py lists the private parts of
django-q2 that Fairway relies on.
"""

from django_q.models import Schedule

from scheduling import retention
from scheduling.accounting import allocation_alerts, daily_rollups
from scheduling.db.locking import scheduler_lock

# The name of each schedule, and the dotted path of its function. Sites have these names stored, so
# a renamed schedule would leave the old one behind.
TASKS = {
    "allocation mail": allocation_alerts.TASK,
    "daily sums": daily_rollups.TASK,
    "retention": retention.TASK,
}


def schedule_all() -> None:
    """Create the schedules, or update them, since an upgrade may have moved a task's function."""
    with scheduler_lock():  # Otherwise two controllers that start together would each create them.
        Schedule.objects.filter(name="retry mail").delete()  # Release 0.1.0 made it.
        for name, function_path in TASKS.items():
            every_minute = {"func": function_path, "schedule_type": Schedule.MINUTES, "minutes": 1}
            Schedule.objects.update_or_create(name=name, defaults=every_minute)
