"""The Django app configuration of `nodes`."""

from django.apps import AppConfig


class NodesConfig(AppConfig):
    """Registers the `nodes` app."""

    name = "nodes"
