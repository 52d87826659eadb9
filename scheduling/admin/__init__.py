"""Django admin, for the nodes too: saving a node takes the turn, which `nodes` knows nothing of."""

from scheduling.admin import cluster, jobs, ledger, people, policy, templates

__all__ = ["cluster", "jobs", "ledger", "people", "policy", "templates"]
