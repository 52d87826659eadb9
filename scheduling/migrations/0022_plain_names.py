"""Rename four models and two fields. No data changes."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("scheduling", "0021_capacity")]
    operations = [
        migrations.AlterModelTable("turn", "scheduling_turn"),
        migrations.RenameModel("Turn", "SchedulerState"),
        migrations.AlterModelTable("outlook", "scheduling_outlook"),
        migrations.RenameModel("Outlook", "ForecastCache"),
        migrations.RenameField("forecastcache", "prospects", "planned_starts"),
        migrations.AlterModelOptions("tally", {}),
        migrations.RenameModel("Tally", "DailyRollup"),
        migrations.RenameModel("TallyMark", "RollupCursor"),
        migrations.RenameField("task", "detour", "migration_constraint"),
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField(
                    "task",
                    "migration_constraint",
                    models.JSONField(help_text="See lifecycle/migration.py.", null=True),
                )
            ]
        ),
    ]
