"""The Django app that holds the scheduler."""

from django.apps import AppConfig


class SchedulingConfig(AppConfig):
    """Connects the app's signal handlers when Django starts."""

    name = "scheduling"

    def ready(self) -> None:
        from scheduling.config import audit, change_signals
        from scheduling.db import connections

        connections.configure_new_connections()
        change_signals.watch_for_changes()
        audit.register_models()
