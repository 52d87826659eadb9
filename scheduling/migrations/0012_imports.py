import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("scheduling", "0011_announcements"),
    ]

    operations = [
        migrations.CreateModel(
            name="ImportedJob",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="scheduling.job",
                    ),
                ),
                ("original_id", models.CharField(db_index=True, max_length=40)),
            ],
        ),
        migrations.CreateModel(
            name="ImportedRecord",
            fields=[
                ("key", models.UUIDField(primary_key=True, serialize=False)),
                (
                    "sums",
                    models.JSONField(
                        help_text="What Grid Engine's qacct adds up, in its order.", null=True
                    ),
                ),
                (
                    "awaits",
                    models.CharField(
                        blank=True, help_text="The task that it is part of.", max_length=200
                    ),
                ),
                ("started_at", models.DateTimeField(null=True)),
                (
                    "attempt",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="records",
                        to="scheduling.attempt",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("awaits", ""), _negated=True),
                        fields=["awaits"],
                        name="record_awaits",
                    )
                ],
            },
        ),
    ]
