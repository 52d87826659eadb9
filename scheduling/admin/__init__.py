"""The Django admin pages for jobs and the site's settings.

The nodes' pages are here too, because saving a node takes the scheduler lock, which the `nodes`
package may not import.
"""

from scheduling.admin import (
    announcements,
    audit,
    cluster,
    jobs,
    ledger,
    limits,
    people,
    qos,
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
    "qos",
    "queues",
    "requests",
    "templates",
]
