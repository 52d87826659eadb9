"""The planner decides which jobs start where. It works on plain data: no Django, clock or I/O.

The caller keeps a `ResourceMap` of what runs and a `Backlog` of what waits. `plan.plan` and
`forecast.forecast` read them and change neither, so the loop, the New job preview and the simulator
all run the same code. Times are whole seconds, and intervals are half-open.
"""
