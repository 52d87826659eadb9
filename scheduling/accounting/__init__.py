"""Accounting: what projects have been charged, what they have left, and reports on their usage.

ledger.py writes the charges, and the other modules read or correct them. The charge formula is in
scheduling/core/charging.py.
"""
