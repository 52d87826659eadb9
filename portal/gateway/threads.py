"""Work that blocks, and so must stay out of the switchboard's event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from django import db

Result = TypeVar("Result")
_QUERIES = ThreadPoolExecutor(2)


async def with_database(work: Callable[[], Result], pool: ThreadPoolExecutor = _QUERIES) -> Result:
    def afresh() -> Result:
        db.close_old_connections()
        return work()

    return await asyncio.get_running_loop().run_in_executor(pool, afresh)
