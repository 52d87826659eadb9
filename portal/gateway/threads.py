"""Threads for the gateway's database work, which would otherwise block its event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from django import db

Result = TypeVar("Result")
_QUERY_THREADS = ThreadPoolExecutor(2)


async def in_database_thread(
    work: Callable[[], Result], pool: ThreadPoolExecutor = _QUERY_THREADS
) -> Result:
    """Run `work` in a thread, after dropping that thread's database connection if it is broken."""

    def run() -> Result:
        db.close_old_connections()
        return work()

    return await asyncio.get_running_loop().run_in_executor(pool, run)
