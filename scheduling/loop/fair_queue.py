"""A queue of job ids that gives each owner a turn, for work that is spread over several passes."""

from collections import OrderedDict, deque


class FairQueue:
    """Job ids in order of arrival for each owner. The owners take turns, one job at a time."""

    def __init__(self) -> None:
        self._by_owner: OrderedDict[int, deque[int]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._by_owner)

    def add(self, owner_id: int, job_id: int) -> None:
        if owner_id not in self._by_owner:
            self._by_owner[owner_id] = deque()
        self._by_owner[owner_id].append(job_id)

    def pop(self) -> int:
        """Remove and return the next job id. The queue must not be empty."""
        owner_id, job_ids = self._by_owner.popitem(last=False)
        job_id = job_ids.popleft()
        if job_ids:
            self._by_owner[owner_id] = job_ids
        return job_id
