"""The rules for every change to a job, shared by the pages, API, admin, commands and loop.

A job passes through `admission` and `submit`, and waits for its `dependencies`. Each run of one of
its tasks is recorded by `attempts`, and `attempt_outcome` decides what follows the run. All changes
are made through a `JobChangeSet`, which saves them together with their events and mail.
"""
