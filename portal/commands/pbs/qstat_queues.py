"""`qstat -Q`, `-q` and `-B`."""

from collections import Counter, defaultdict

from django.db.models import Count

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.pbs import ids, long_format
from portal.commands.pbs.attributes import Attributes, size
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.options import ParsedOptions
from scheduling.lifecycle import lookup
from scheduling.models import Queue, Task

_STATES = {"T": "Transit", "Q": "Queued", "H": "Held", "W": "Waiting", "R": "Running"}
_STATES |= {"E": "Exiting", "B": "Begun"}


def show(call: Call, options: ParsedOptions) -> int:
    counts, site = _counts(), call.config.site
    servers = (word if "B" in options else word.partition("@")[2] for word in options.operands)
    call.check_servers(*(name.removeprefix("@") for name in servers))
    if "B" in options:
        total = sum(counts.values(), Counter[str]())
        title, described = "Server", {site.name: _server(call, total)}
        table = [
            "Server             Max   Tot   Que   Run   Hld   Wat   Trn   Ext Status",
            "---------------- ----- ----- ----- ----- ----- ----- ----- ----- -----------",
            f"{site.name:<16.16}     0 {total.total():5} {_columns(total)} Active",
        ]
    else:
        queues = _named(call, options)
        title, described = "Queue", {q.name: _queue(call, q, counts[q.pk]) for q in queues}
        table = (_states if "Q" in options else _limits)(call, queues, counts)
    if "F" in options:
        long_format.print_json(call, title, described)
    elif "f" in options:
        long_format.print_text(call, title, described, wrap="w" not in options)
    else:
        call.print(*table)
    return 0


def _counts() -> defaultdict[int, Counter[str]]:
    """Of each queue's jobs, by their letter. Only for an array does that take several tasks."""
    counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
    single = Task.objects.filter(ended_at=None, job__ended_at=None, job__array="")
    for queue, state, count in single.values_list("job__queue", "state").annotate(Count("id")):
        counts[queue][ids.task_letter(Task(state=state)).replace("S", "R")] += count
    arrays = listing.load_tasks(lookup.unfinished().exclude(array=""))
    for job in {task.job_id: task.job for task in arrays}.values():
        counts[job.queue_id][ids.job_letter(job).replace("S", "R")] += 1
    return counts


def _named(call: Call, options: ParsedOptions) -> list[Queue]:
    names = [name for word in options.operands if (name := word.partition("@")[0])]
    for name in names:
        if name not in call.config.queues:
            raise RequestError(ErrorCode.QUEUE, f"there is no queue {name}")
    return [call.config.queues[name] for name in names or call.config.queues]


def _columns(count: Counter[str]) -> str:
    return " ".join(f"{count[letter] + count['B'] * (letter == 'R'):5}" for letter in "QRHWTE")


def _states(call: Call, queues: list[Queue], counts: dict[int, Counter[str]]) -> list[str]:
    return [
        "Queue              Max   Tot Ena Str   Que   Run   Hld   Wat   Trn   Ext Type",
        "---------------- ----- ----- --- --- ----- ----- ----- ----- ----- ----- ----",
        *(
            f"{queue.name:<16.16}     0 {counts[queue.pk].total():5} "
            f"{'yes' if queue.enabled else 'no':>3} {'yes' if queue.started else 'no':>3} "
            f"{_columns(counts[queue.pk])} {'Rout' if queue.name in call.config.routes else 'Exec'}"
            for queue in queues
        ),
    ]


def _limits(call: Call, queues: list[Queue], counts: dict[int, Counter[str]]) -> list[str]:
    lines = [
        "",
        f"server: {call.config.site.name}",
        "",
        "Queue            Memory CPU Time Walltime Node   Run   Que   Lm  State",
        "---------------- ------ -------- -------- ---- ----- ----- ----  -----",
    ]
    all_running = all_waiting = 0
    for queue in queues:
        count, limit = counts[queue.pk], queue.max_walltime_seconds
        running = count["R"] + count["B"] + count["E"]
        all_running, all_waiting = all_running + running, all_waiting + count.total() - running
        walltime = units.clock(limit) if limit else "--   "
        walltime = walltime if len(walltime) <= 8 else walltime[:-3]
        lines.append(
            f"{queue.name:<16.16}   --      --    {walltime:>8}  --  {running:5} "
            f"{count.total() - running:5}   --   {'DE'[queue.enabled]} {'SR'[queue.started]}"
        )
    return [*lines, f"{'':47}----- -----", f"{'':47}{all_running:5} {all_waiting:5}"]


def _totals(count: Counter[str]) -> Attributes:
    by_state = " ".join(f"{word}:{count[letter]}" for letter, word in _STATES.items())
    return {"total_jobs": count.total(), "state_count": by_state}


def _queue(call: Call, queue: Queue, count: Counter[str]) -> Attributes:
    def walltime(seconds: int | None) -> Attributes | None:
        return {"walltime": units.clock(seconds)} if seconds else None

    routes = call.config.routes.get(queue.name)
    found = {
        "queue_type": "Route" if routes else "Execution",
        **_totals(count),
        "resources_max": walltime(queue.max_walltime_seconds),
        "resources_min": walltime(queue.min_walltime_seconds),
        "resources_default": walltime(queue.default_walltime_seconds),
        "route_destinations": routes and ",".join(routes),
        "max_array_size": queue.max_array_size,
        "enabled": str(queue.enabled),
        "started": str(queue.started),
    }
    return {name: value for name, value in found.items() if value is not None}


def _server(call: Call, count: Counter[str]) -> Attributes:
    site = call.config.site
    memory = {"mem": size(site.default_mem_bytes)} if site.default_mem_bytes else {}
    return {
        "server_state": "Active",
        "server_host": site.name,
        "scheduling": "True",
        **_totals(count),
        "default_queue": str(call.config.default_queue),
        "default_chunk": {"ncpus": site.default_ncpus, **memory},
        "max_array_size": site.max_array_size,
        "job_history_enable": "True",
        "pbs_version": "23.06.06",
    }
