"""srun's part in starting MPI: it carries the exchange between the step's hosts.

In a *fence*, each host that has some of the ranks sends its data, and then gets everyone's. A host
may also ask for the data of one rank on another node. pmi.py and pmix.py are the hosts' side.
"""

from __future__ import annotations

from collections import deque

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..session import Note


class Exchange:
    """The open fences of one step. `send` passes a note to the host of a place."""

    def __init__(self, place_of_rank: list[int], send: Callable[[int, Note], None]) -> None:
        self._place_of_rank = place_of_rank
        self._all_places = frozenset(place_of_rank)
        self._send = send
        self._ended_places: set[int] = set()
        # For each kind of fence, the places that take part, and what each has sent so far.
        self._fences: dict[str, tuple[frozenset[int], dict[int, deque[object]]]] = {}

    def on_note(self, place: int, note: Note) -> None:
        if "fence" in note:
            key = note["fence"]
            if key not in self._fences:
                places = frozenset(self._place_of_rank[rank] for rank in note["ranks"] or ())
                self._fences[key] = (places or self._all_places, {})
            self._fences[key][1].setdefault(place, deque()).append(note["data"])
            self._complete(key)
        elif "wants" in note:
            owner = self._place_of_rank[note["wants"]]
            if owner in self._ended_places:
                self._send(place, {"has": note["wants"], "data": None})
            else:
                self._send(owner, {**note, "asker": place})
        elif "has" in note:
            self._send(note["asker"], note)

    def on_place_ended(self, place: int) -> None:
        """Stop waiting for a host whose tasks have all ended."""
        self._ended_places.add(place)
        for key in list(self._fences):
            self._complete(key)

    def _complete(self, key: str) -> None:
        places, sent = self._fences[key]
        while sent and len(sent) + len(self._ended_places) >= len(places):
            if places - self._ended_places - sent.keys():
                break
            present = sorted(sent)
            data = [sent[place].popleft() for place in present]
            for place in present:
                self._send(place, {"fenced": key, "data": data})
                if not sent[place]:
                    del sent[place]
        if not sent:
            del self._fences[key]
