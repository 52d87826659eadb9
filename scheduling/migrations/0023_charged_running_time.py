"""Store with each new ledger entry the running time that it pays for."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("scheduling", "0022_plain_names")]
    operations = [
        migrations.AddField(
            "charge", "running_seconds", models.BigIntegerField(editable=False, null=True)
        )
    ]
