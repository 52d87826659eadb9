"""The loop's step that unblocks tasks once their dependencies are met.

A *dependent* is a job that waits for a *target* job. lifecycle/dependency_rules.py has the rules.

    tracker      Takes in what has changed, and shares a pass's work between the users.
    user_work    One user's outstanding work, as a sequence of short steps.
    index        What is kept in memory: ids and counts.
    rows         Reads and writes the dependencies that change.
    targets      Reads the states of targets' tasks.
    singletons   The jobs that wait to be the oldest of their name.
    unblocking   Applies a verdict to a job's tasks.

Work that does not fit in a pass is kept only in memory. A new leader finds it again, since it
compares each unsettled dependency with its target. The one thing that a target's tasks no longer
show is an end from before a requeue, and `EarlierEnd` keeps that.
"""
