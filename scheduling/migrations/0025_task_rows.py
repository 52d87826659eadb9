"""Index the rows of tasks so that part of a large array can be read without the rest."""

from django.db import migrations, models
from django.db.models import Q


def fill_last_indices(apps, schema_editor):
    Task = apps.get_model("scheduling", "Task")
    shared = Task.objects.filter(Q(indices__contains="-") | Q(indices__contains=","))
    rows = [Task(pk=pk, last_index=each.last) for pk, each in shared.values_list("pk", "indices")]
    Task.objects.bulk_update(rows, ["last_index"], batch_size=200)


class Migration(migrations.Migration):

    dependencies = [
        ('scheduling', '0024_dependency_counts'),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name='task',
            name='task_live',
        ),
        migrations.AddField(
            model_name='inbox',
            name='task_ids',
            field=models.JSONField(help_text='The changed rows, if not all may be.', null=True),
        ),
        migrations.AddField(
            model_name='task',
            name='last_index',
            field=models.PositiveIntegerField(help_text='Empty if it has one index.', null=True),
        ),
        migrations.AddIndex(
            model_name='task',
            index=models.Index(condition=models.Q(('ended_at', None)), fields=['job', 'state', 'first_index'], name='task_live_by_state'),
        ),
        migrations.AddIndex(
            model_name='task',
            index=models.Index(condition=models.Q(('last_index__isnull', False)), fields=['job', 'last_index'], name='task_shared'),
        ),
        migrations.RunPython(fill_last_indices, migrations.RunPython.noop),
    ]
