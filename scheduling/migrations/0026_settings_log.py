"""Add the log of what each version of the settings changed."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("scheduling", "0025_task_rows")]

    operations = [
        migrations.CreateModel(
            name="SettingsChange",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("previous", models.CharField(max_length=16)),
                ("version", models.CharField(max_length=16)),
                ("part", models.CharField(max_length=16)),
                ("ids", models.JSONField(default=list)),
            ],
        ),
    ]
