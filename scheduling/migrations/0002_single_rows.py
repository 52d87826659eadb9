from django.db import migrations


def create(apps, schema_editor):
    for name in ("Site", "Turn", "Outlook"):
        apps.get_model("scheduling", name).objects.create()


class Migration(migrations.Migration):
    dependencies = [("scheduling", "0001_initial")]
    operations = [migrations.RunPython(create, migrations.RunPython.noop)]
