"""Decides what starts where, from plain data: no Django, no clock and no I/O."""
