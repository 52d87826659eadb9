"""The order in which several processes run the tests, so that none is left alone with a slow one.

xdist gives each process an equal run of the list, and one that is done takes from the end of
another's. So each run begins with slow tests, and ends with quick ones.
"""

# Directories and files whose tests stay together. Each process begins with one of these sets.
_SLOW = (
    ("agent/test_systemd_guest.py",),
    ("deployment", "cluster", "clients", "manual"),
    ("site", "backup"),
)


def arrange(items, processes):
    def rank(item):
        path = item.nodeid.removeprefix("tests/")
        places = ((n, i, name) for n, names in enumerate(_SLOW) for i, name in enumerate(names))
        return next(((n, i) for n, i, name in places if path.startswith(name)), None)

    runs = [[] for _ in range(processes)]
    for item in sorted(filter(rank, items), key=rank):
        runs[rank(item)[0] % processes].append(item)
    quick = [item for item in items if not rank(item)]
    arranged = []
    for number, run in enumerate(runs):
        count = max((len(items) - len(arranged)) // (processes - number) - len(run), 0)
        arranged += run + quick[:count]
        del quick[:count]
    return arranged + quick
