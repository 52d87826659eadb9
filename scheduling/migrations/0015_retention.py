import django.core.validators
from django.db import migrations, models


def days(name, label, what):
    limits = [django.core.validators.MinValueValidator(1), django.core.validators.MaxValueValidator(36500)]
    return migrations.AddField(
        model_name='site',
        name=name,
        field=models.PositiveIntegerField(
            blank=True, help_text=f'In days. {what} Empty: for ever.', null=True, validators=limits, verbose_name=label
        ),
    )


class Migration(migrations.Migration):

    dependencies = [('scheduling', '0014_listing')]

    operations = [
        days('keep_events_days', 'keep events', "Jobs' histories, from the end of each job."),
        days('keep_samples_days', 'keep samples', "Jobs' charts of CPU and memory, likewise."),
        days('keep_mail_days', 'keep mail', 'Mail that was sent or given up.'),
        days('keep_audit_days', 'keep the audit log', 'Changes to settings.'),
    ]
