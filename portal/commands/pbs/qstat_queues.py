"""PBS's `qstat -Q` and `qstat -q`, which show queues, and `qstat -B`, which shows the server."""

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

_STATE_NAMES = {"T": "Transit", "Q": "Queued", "H": "Held", "W": "Waiting", "R": "Running"}
_STATE_NAMES |= {"E": "Exiting", "B": "Begun"}


def show(call: Call, options: ParsedOptions) -> int:
    counts = _count_jobs()
    site = call.config.site
    servers = (word if "B" in options else word.partition("@")[2] for word in options.operands)
    call.check_servers(*(name.removeprefix("@") for name in servers))
    if "B" in options:
        total = sum(counts.values(), Counter[str]())
        title = "Server"
        described = {site.name: _server_attributes(call, total)}
        table = [
            "Server             Max   Tot   Que   Run   Hld   Wat   Trn   Ext Status",
            "---------------- ----- ----- ----- ----- ----- ----- ----- ----- -----------",
            f"{site.name:<16.16}     0 {total.total():5} {_count_columns(total)} Active",
        ]
    else:
        queues = _named_queues(call, options)
        title = "Queue"
        described = {q.name: _queue_attributes(call, q, counts[q.pk]) for q in queues}
        make_table = _states_table if "Q" in options else _limits_table
        table = make_table(call, queues, counts)
    if "F" in options:
        long_format.print_json(call, title, described.items())
    elif "f" in options:
        long_format.print_text(call, title, described.items(), wrap="w" not in options)
    else:
        call.print(*table)
    return 0


def _count_jobs() -> defaultdict[int, Counter[str]]:
    """Count each queue's jobs by state letter. Suspended jobs count as running.

    The database counts plain jobs. An array's letter depends on all of its tasks, so those are
    loaded.
    """
    counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
    single = Task.objects.filter(ended_at=None, job__ended_at=None, job__array="")
    for queue, state, count in single.values_list("job__queue", "state").annotate(Count("id")):
        counts[queue][ids.task_letter(Task(state=state)).replace("S", "R")] += count
    for rows in listing.by_job(lookup.unfinished_jobs().exclude(array="")):
        counts[rows.job.queue_id][ids.job_letter(rows.job).replace("S", "R")] += 1
    return counts


def _named_queues(call: Call, options: ParsedOptions) -> list[Queue]:
    names = [name for word in options.operands if (name := word.partition("@")[0])]
    for name in names:
        if name not in call.config.queues:
            raise RequestError(ErrorCode.QUEUE, f"there is no queue {name}")
    return [call.config.queues[name] for name in names or call.config.queues]


def _count_columns(count: Counter[str]) -> str:
    """Write the columns Que, Run, Hld, Wat, Trn and Ext. An array that has begun counts as Run."""
    numbers = (count["Q"], count["R"] + count["B"], count["H"], count["W"], count["T"], count["E"])
    return " ".join(f"{number:5}" for number in numbers)


def _states_table(call: Call, queues: list[Queue], counts: dict[int, Counter[str]]) -> list[str]:
    lines = [
        "Queue              Max   Tot Ena Str   Que   Run   Hld   Wat   Trn   Ext Type",
        "---------------- ----- ----- --- --- ----- ----- ----- ----- ----- ----- ----",
    ]
    for queue in queues:
        count = counts[queue.pk]
        enabled = "yes" if queue.enabled else "no"
        started = "yes" if queue.started else "no"
        kind = "Rout" if queue.name in call.config.routes else "Exec"
        lines.append(
            f"{queue.name:<16.16}     0 {count.total():5} {enabled:>3} {started:>3} "
            f"{_count_columns(count)} {kind}"
        )
    return lines


def _limits_table(call: Call, queues: list[Queue], counts: dict[int, Counter[str]]) -> list[str]:
    lines = [
        "",
        f"server: {call.config.site.name}",
        "",
        "Queue            Memory CPU Time Walltime Node   Run   Que   Lm  State",
        "---------------- ------ -------- -------- ---- ----- ----- ----  -----",
    ]
    all_running = all_waiting = 0
    for queue in queues:
        count = counts[queue.pk]
        limit = queue.max_walltime_seconds
        running = count["R"] + count["B"] + count["E"]
        waiting = count.total() - running
        all_running += running
        all_waiting += waiting
        walltime = units.format_duration(limit) if limit else "--   "
        if len(walltime) > 8:
            walltime = walltime.rpartition(":")[0]  # Leave out the seconds.
        enabled = "E" if queue.enabled else "D"
        started = "R" if queue.started else "S"
        lines.append(
            f"{queue.name:<16.16}   --      --    {walltime:>8}  --  {running:5} "
            f"{waiting:5}   --   {enabled} {started}"
        )
    return [*lines, f"{'':47}----- -----", f"{'':47}{all_running:5} {all_waiting:5}"]


def _totals(count: Counter[str]) -> Attributes:
    by_state = " ".join(f"{word}:{count[letter]}" for letter, word in _STATE_NAMES.items())
    return {"total_jobs": count.total(), "state_count": by_state}


def _queue_attributes(call: Call, queue: Queue, count: Counter[str]) -> Attributes:
    def walltime(seconds: int | None) -> Attributes | None:
        return {"walltime": units.format_duration(seconds)} if seconds else None

    routes = call.config.routes.get(queue.name)
    attributes = {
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
    return {name: value for name, value in attributes.items() if value is not None}


def _server_attributes(call: Call, count: Counter[str]) -> Attributes:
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
