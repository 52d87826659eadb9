"""Django admin, for the nodes too: saving a node takes the turn, which `nodes` knows nothing of."""

from scheduling.admin import (
    announcements,
    audit,
    cluster,
    jobs,
    ledger,
    limits,
    people,
    queues,
    requests,
    templates,
)

__all__ = [
    "announcements",
    "audit",
    "cluster",
    "jobs",
    "ledger",
    "limits",
    "people",
    "queues",
    "requests",
    "templates",
]
