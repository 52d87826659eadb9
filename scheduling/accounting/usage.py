"""An attempt is charged its granted cores times its running time, suspension excluded."""

from django.db.models import F, FloatField, Sum

from scheduling.models import Attempt, Project


def core_hours_by_user(project: Project) -> dict[str, float]:
    attempts = Attempt.objects.filter(job__project=project).values_list("job__owner__username")
    seconds = Sum(F("running_seconds") * F("ncpus"), output_field=FloatField())
    return {user: total / 3600 for user, total in attempts.annotate(total=seconds)}
