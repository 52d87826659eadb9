from django.apps import AppConfig


class SchedulingConfig(AppConfig):
    name = "scheduling"

    def ready(self) -> None:
        from scheduling.config import audit, cluster_config
        from scheduling.db import connections

        connections.watch()
        cluster_config.watch_for_changes()
        audit.watch()
