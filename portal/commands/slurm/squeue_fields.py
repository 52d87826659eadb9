"""The columns that squeue can show.

To add a column, add a line to `FIELDS`. Its value comes from a `JobRecord` (records.py), which
sacct and scontrol share. If the value needs an attribute that a waiting job's light row lacks,
mypy reports it: see ../common/pending_rows.py. The default columns are in squeue.py.

Each field declares how it varies within a group of waiting jobs, for squeue_grouped.py. `_per_job`
is always correct. `_shared` is faster, and is correct only if the value follows from the fields of
`PendingJobGroup`.
"""

import enum
from dataclasses import dataclass
from functools import partial

from portal.commands.common import task_facts
from portal.commands.slurm.formatting import Field, duration, timestamp
from portal.commands.slurm.records import STATE_CODES, JobRecord
from scheduling.dialects import hostlist


class InGroup(enum.Enum):
    """What a field's value is for the jobs of one `PendingJobGroup`."""

    SHARED = enum.auto()  # The same for all of them.
    JOB_ID = enum.auto()  # Each job's id, which the group has a list of.
    JOB_NAME = enum.auto()  # Each job's name, likewise.
    PER_JOB = enum.auto()  # Anything else. It is worked out for each job.


@dataclass(frozen=True, kw_only=True)
class SqueueField(Field[JobRecord]):
    """A field of squeue."""

    in_group: InGroup


_shared = partial(SqueueField, in_group=InGroup.SHARED)
_job_id = partial(SqueueField, in_group=InGroup.JOB_ID)
_job_name = partial(SqueueField, in_group=InGroup.JOB_NAME)
_per_job = partial(SqueueField, in_group=InGroup.PER_JOB)


def _scratch(record: JobRecord) -> object:
    return record.job.spec.node_resources.get("scratch", 0)


# The arguments are the letter for -o, the names for -O, the title and the value.
FIELDS = [
    _job_id("i", "jobarrayid stepid", "JOBID", lambda r: r.id),
    _job_id("A", "jobid", "JOBID", lambda r: r.number),
    _job_id("F", "arrayjobid", "ARRAY_JOB_ID", lambda r: r.job.id),
    _shared("K", "arraytaskid", "ARRAY_TASK_ID", lambda r: r.array_tasks if r.job.array else "N/A"),
    _job_name("j", "name", "NAME", lambda r: r.name),
    _shared("P", "partition", "PARTITION", lambda r: r.partition),
    _shared("u", "username", "USER", lambda r: r.job.account),
    _shared("U", "userid", "UID", lambda r: task_facts.unix_uid(r.job.account)),
    _per_job("g", "groupname", "GROUP", lambda r: task_facts.unix_group(r.job).name),
    _per_job("G", "groupid", "GROUP", lambda r: task_facts.unix_group(r.job).gid),
    _per_job("a", "account", "ACCOUNT", lambda r: r.job.spec.project),
    _shared("T", "state", "STATE", lambda r: r.state),
    _shared("t", "statecompact", "ST", lambda r: STATE_CODES[r.state]),
    _shared("r", "reason", "REASON", lambda r: r.reason),
    _shared("R", "reasonlist", "NODELIST(REASON)", lambda r: r.nodes_or_reason),
    _shared("N", "nodelist", "NODELIST", lambda r: r.nodes),
    _shared("B", "batchhost", "EXEC_HOST", lambda r: r.attempt.node_name if r.attempt else "n/a"),
    _per_job("n", "reqnodes", "REQ_NODES", lambda r: hostlist.fold(r.job.spec.required_hosts)),
    _per_job("x", "excnodes", "EXC_NODES", lambda r: hostlist.fold(r.job.spec.excluded_hosts)),
    _shared("Y", "schednodes", "SCHEDNODES", lambda r: "(null)"),
    _shared("M", "timeused", "TIME", lambda r: duration(r.elapsed), overflows=True),
    _shared("l", "timelimit", "TIME_LIMIT", lambda r: duration(r.time_limit), overflows=True),
    _shared("L", "timeleft", "TIME_LEFT", lambda r: duration(r.time_left), overflows=True),
    _per_job("V", "submittime", "SUBMIT_TIME", lambda r: timestamp(r.call, r.job.submitted_at)),
    _per_job("S", "starttime", "START_TIME", lambda r: timestamp(r.call, r.starts_at)),
    _per_job("e", "endtime", "END_TIME", lambda r: timestamp(r.call, r.ends_at)),
    _shared("C", "numcpus", "CPUS", lambda r: r.cpus),
    _shared("D", "numnodes", "NODES", lambda r: r.node_count),
    _per_job("c", "mincpus", "MIN_CPUS", lambda r: r.request.spec.chunks[0].ncpus),
    _per_job("m", "minmemory", "MIN_MEMORY", lambda r: r.memory),
    _per_job("d", "mintmpdisk", "MIN_TMP_DISK", _scratch),
    _per_job("b", "gres tres-per-node", "TRES_PER_NODE", lambda r: r.gres),
    _per_job("f", "feature", "FEATURES", lambda r: r.features),
    _per_job("E", "dependency", "DEPENDENCY", lambda r: r.dependency),
    _per_job("k", "comment", "COMMENT", lambda r: r.label("comment")),
    _per_job("w", "wckey", "WCKEY", lambda r: r.label("wckey")),
    _per_job("o", "command", "COMMAND", lambda r: r.visible_path(r.job.spec.command)),
    _per_job("Z", "workdir", "WORK_DIR", lambda r: r.visible_path(r.job.spec.workdir)),
    _shared("q", "qos", "QOS", lambda r: r.job.qos or "(null)"),
    _per_job("v", "reservation", "RESERVATION", lambda r: r.job.spec.reservation or "(null)"),
    _per_job("y", "nice", "NICE", lambda r: -r.job.spec.priority),
    _per_job("Q", "prioritylong", "PRIORITY", lambda r: r.priority),
    _per_job("p", "priority", "PRIORITY", lambda r: f"{r.priority / 2**32:.14f}"),
    _per_job("", "hetjobid", "HET_JOB_ID", lambda r: r.het_ids[0]),
    _per_job("", "hetjoboffset", "HET_JOB_OFFSET", lambda r: r.het_ids[1]),
    _per_job("", "hetjobidset", "HET_JOB_ID_SET", lambda r: r.het_ids[2]),
    _per_job("", "numtasks", "TASKS", lambda r: r.request.spec.chunk_count),
    _per_job("", "cpus-per-task", "CPUS_PER_TASK", lambda r: r.request.spec.chunks[0].ncpus),
    _per_job("", "tres tres-alloc", "TRES_ALLOC", lambda r: r.tres),
    _per_job("", "exit_code", "EXIT_CODE", lambda r: r.exit_code),
    _per_job("", "restartcnt", "RESTART_COUNT", lambda r: r.restarts),
    _per_job("", "requeue", "REQUEUE", lambda r: int(r.job.spec.rerunnable)),
    _per_job("", "stdout", "STDOUT", lambda r: r.output_paths.stdout),
    _per_job("", "stderr", "STDERR", lambda r: r.output_paths.stderr),
    _per_job("", "cluster", "CLUSTER", lambda r: r.call.config.site.name),
]
