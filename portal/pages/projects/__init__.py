"""The pages of a project: its ledger, members and allocations."""
