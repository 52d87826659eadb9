import django.db.models.deletion
import scheduling.models.fields
from django.conf import settings
from django.db import migrations, models


def count_dependencies(apps, schema_editor):
    dependencies = apps.get_model('scheduling', 'Dependency').objects
    of_job = dependencies.filter(job=models.OuterRef('id')).values('job')
    jobs = apps.get_model('scheduling', 'Job').objects.filter(id__in=dependencies.values('job'))
    jobs.update(dependency_count=of_job.annotate(rows=models.Count('id')).values('rows'))


class Migration(migrations.Migration):

    dependencies = [
        ('scheduling', '0023_charged_running_time'),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name='EarlierEnd',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('indices', scheduling.models.fields.IndexSetField()),
                ('state', models.CharField(max_length=16)),
                ('last_dependency_id', models.PositiveBigIntegerField(help_text='Later ones do not see it.')),
            ],
        ),
        migrations.AddField(
            model_name='job',
            name='dependency_count',
            field=models.PositiveIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name='job',
            name='dependency_version',
            field=models.PositiveIntegerField(db_default=0, default=0, help_text='How often they have been replaced.'),
        ),
        migrations.AlterField(
            model_name='dependency',
            name='job',
            field=models.ForeignKey(db_constraint=False, db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='dependencies', to='scheduling.job'),
        ),
        migrations.AlterField(
            model_name='dependency',
            name='target',
            field=models.ForeignKey(db_constraint=False, null=True, on_delete=django.db.models.deletion.CASCADE, related_name='dependents', to='scheduling.job'),
        ),
        migrations.AddIndex(
            model_name='attempt',
            index=models.Index(condition=models.Q(('unconfirmed', True)), fields=['job'], name='attempt_unconfirmed'),
        ),
        migrations.AddIndex(
            model_name='dependency',
            index=models.Index(fields=['job', 'id'], name='dependency_by_job'),
        ),
        migrations.AddIndex(
            model_name='job',
            index=models.Index(condition=models.Q(('ended_at', None)), fields=['owner', 'name', 'id'], name='job_live_by_name'),
        ),
        migrations.AddField(
            model_name='earlierend',
            name='job',
            field=models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='scheduling.job'),
        ),
        migrations.RunPython(count_dependencies, migrations.RunPython.noop),
    ]
