"""The site's processes, which take turns in this one: the loop, and the workers that run commands.

A process can crash just before or just after any of its commits. A command can also be overtaken
each time that it is about to take the scheduler lock, and so between the slices of long work.
"""

import sys
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

from django.db import DEFAULT_DB_ALIAS, connections

from scheduling.config import cluster_config
from scheduling.db import locking, slices


class Crash(BaseException):
    """The process has been killed. This is no `Exception`, so that Fairway cannot handle it."""


class PlannedCrash(NamedTuple):
    commits_first: int  # How many commits succeed before the one at which it crashes.
    moment: str  # `before` or `after` that commit.


class Process:
    def __init__(self, name):
        self.name = name
        self.planned_crash = None
        self.configs = ()  # Each process has its own cached cluster config.


class Processes:
    """Runs code as one process or another.

    `on_crash` is called with the process and the moment of each crash, and `on_overtaking` whenever
    a command is about to take the lock.
    """

    def __init__(self, on_crash, on_overtaking):
        self.commits = 0
        self._on_crash = on_crash
        self._on_overtaking = on_overtaking
        self._connection = connections[DEFAULT_DB_ALIAS]
        self._real_commit = self._connection.commit
        self._real_lock = locking.scheduler_lock
        self._current = None
        self._has_crashed = False

    @contextmanager
    def installed(self):
        """Intercept commits and the scheduler lock, in every module that has imported that."""
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(self._connection, "commit", self._commit))
            stack.enter_context(mock.patch.object(slices, "PAUSE_SECONDS", 0))
            stack.enter_context(mock.patch.object(cluster_config, "_cached", ()))
            _replace_lock(self._real_lock, lock := self._lock)
            stack.callback(_replace_lock, lock, self._real_lock)
            yield

    @contextmanager
    def running(self, process):
        """Run the block as this process. If that crashes, the block raises `Crash`."""
        outer, outer_configs = self._current, cluster_config._cached
        self._current = process
        cluster_config._cached = process.configs
        try:
            yield
        finally:
            process.configs = () if self._has_crashed else cluster_config._cached
            self._current, cluster_config._cached = outer, outer_configs
            self._has_crashed = False

    def _lock(self, *arguments, **options):
        if self._current and not (self._connection.in_atomic_block or self._has_crashed):
            self._on_overtaking(self._current)
        return self._real_lock(*arguments, **options)

    def _commit(self):
        moment = "before" if self._has_crashed else self._moment_of_crash()
        if moment == "before":
            self._connection.rollback()
        else:
            self._real_commit()
            self.commits += 1
        if moment:
            self._connection.run_on_commit = []
            if not self._has_crashed:
                self._on_crash(self._current, moment)
            self._has_crashed = True
            raise Crash

    def _moment_of_crash(self):
        """Count a commit towards the planned crash, and return its moment if it is due."""
        process = self._current
        if not (process and process.planned_crash):
            return ""
        commits_first, moment = process.planned_crash
        process.planned_crash = PlannedCrash(commits_first - 1, moment) if commits_first else None
        return "" if commits_first else moment


def _replace_lock(old, new):
    for name, module in list(sys.modules.items()):
        if name.startswith(("scheduling.", "portal.")):
            if vars(module).get("scheduler_lock") is old:
                module.scheduler_lock = new
