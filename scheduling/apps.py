from django.apps import AppConfig


class SchedulingConfig(AppConfig):
    name = "scheduling"

    def ready(self) -> None:
        from scheduling import audit, site_view
        from scheduling.models import connections

        connections.watch()
        site_view.watch_for_changes()
        audit.watch()
