"""Decides what starts where, from plain data: no Django, no clock and no I/O.

The caller keeps a `Board` of what runs and a `Backlog` of what waits. `plan` and `forecast` read
them and change neither. Times are whole seconds, and intervals are half-open.
"""
