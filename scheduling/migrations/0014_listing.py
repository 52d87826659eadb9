import json
import logging

import django.db.models.deletion
from django.conf import settings
from django.db import DatabaseError, migrations, models, transaction


def copy_queue_choices(apps, schema_editor):
    jobs = apps.get_model('scheduling', 'Job').objects
    several = jobs.filter(spec_json__regex=r'"queues": \["[^"]*", ')
    for pk, text in several.values_list('id', 'spec_json'):
        named = dict.fromkeys(entry.partition('@')[0] for entry in json.loads(text).get('queues', ()))
        if len(named) > 1:
            jobs.filter(id=pk).update(queue_choices=','.join(named))


def index_names(apps, schema_editor):
    """The expression is the one that `name__icontains` compares. A search works without it."""
    if schema_editor.connection.vendor != 'postgresql':
        return
    try:
        with transaction.atomic():
            schema_editor.execute('CREATE EXTENSION IF NOT EXISTS pg_trgm')
            # Whoever fills the list of pending entries must sort them in, so it is kept short.
            schema_editor.execute(
                'CREATE INDEX job_name_parts ON scheduling_job USING gin (UPPER(name) gin_trgm_ops) '
                'WITH (gin_pending_list_limit = 256)'
            )
            schema_editor.execute('ANALYZE scheduling_job')  # The planner knows nothing of it yet.
    except DatabaseError as error:
        logging.getLogger(__name__).warning('Searches by name will have no index: %s', error)


class Migration(migrations.Migration):

    dependencies = [
        ('scheduling', '0013_caps_and_requests'),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddField(
            model_name='job',
            name='queue_choices',
            field=models.TextField(blank=True, db_default='', default='', help_text='With commas, if it names several queues.'),
        ),
        migrations.AlterField(
            model_name='job',
            name='owner',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.PROTECT, related_name='jobs', to=settings.AUTH_USER_MODEL),
        ),
        migrations.AlterField(
            model_name='job',
            name='project',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.PROTECT, related_name='jobs', to='scheduling.project'),
        ),
        migrations.AlterField(
            model_name='job',
            name='queue',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.PROTECT, related_name='jobs', to='scheduling.queue'),
        ),
        migrations.AlterField(
            model_name='task',
            name='job',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='tasks', to='scheduling.job'),
        ),
        migrations.AddIndex(
            model_name='job',
            index=models.Index(condition=models.Q(('ended_at', None)), fields=['account'], name='job_live_of'),
        ),
        migrations.AddIndex(
            model_name='job',
            index=models.Index(condition=models.Q(('ended_at__isnull', False)), fields=['ended_at'], name='job_ended'),
        ),
        migrations.AddIndex(
            model_name='job',
            index=models.Index(fields=['owner', 'id'], name='job_by_owner'),
        ),
        migrations.AddIndex(
            model_name='job',
            index=models.Index(fields=['project', 'id'], name='job_by_project'),
        ),
        migrations.AddIndex(
            model_name='job',
            index=models.Index(fields=['queue', 'id'], name='job_by_queue'),
        ),
        migrations.AddIndex(
            model_name='job',
            index=models.Index(fields=['state', 'id'], name='job_by_state'),
        ),
        migrations.AddIndex(
            model_name='job',
            index=models.Index(fields=['id', 'submitted_at'], name='job_submitted'),
        ),
        migrations.RunPython(
            index_names, lambda apps, editor: editor.execute('DROP INDEX IF EXISTS job_name_parts')
        ),
        migrations.RunPython(copy_queue_choices, migrations.RunPython.noop),
    ]
