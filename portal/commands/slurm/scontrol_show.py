"""`scontrol show`, which prints jobs, steps, partitions, nodes and settings as Key=Value."""

from collections.abc import Iterable, Iterator
from itertools import chain

from django.db.models import Q

from portal.commands.common import job_rows, listing, task_facts
from portal.commands.common.call import Call
from portal.commands.common.node_usage import NodeUsage, load_nodes
from portal.commands.common.pending_rows import job_model, task_model
from portal.commands.slurm import formatting, records, reservations, sinfo, step_ids, step_rows
from portal.commands.slurm.formatting import duration, timestamp
from portal.commands.slurm.records import JobRecord
from portal.commands.slurm.scontrol_arguments import parse_hosts
from portal.server import served_request
from scheduling import privacy
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.core.units import MB
from scheduling.dialects import checkpointing, hostlist, values
from scheduling.lifecycle import lookup
from scheduling.lifecycle.qos import is_offered_in
from scheduling.models import Job, Queue

Block = list[str]  # The lines of one job, partition or node.


def run(call: Call, words: list[str], *, one_line: bool) -> int:
    """Show `ENTITY [NAME]` or `ENTITY=NAME`."""
    entity, _, name = words[0].partition("=")
    if not name and len(words) > 1:
        name = words[1]
    try:
        _show(call, entity.lower(), name, one_line)
    except RequestError as error:
        if error.error_code in (ErrorCode.UNKNOWN_JOB, ErrorCode.BAD_ID):
            call.print_error("slurm_load_jobs error: Invalid job id specified")
        elif error.error_code in (ErrorCode.QUEUE, ErrorCode.HOST):
            call.print(str(error))
        else:
            raise
        return 1
    return 0


def _show(call: Call, entity: str, name: str, one_line: bool) -> None:
    served_request.begin_listing()
    blocks: Iterable[Block] = []
    if entity in ("job", "jobs", "jobid"):
        jobs = _job_blocks(call, name)
        if first := next(jobs, None):
            blocks = chain([first], jobs)
        else:
            call.print("No jobs in the system")
    elif entity.startswith("part"):
        blocks = list(_partition_blocks(call, name))
    elif entity.startswith("node"):
        blocks = list(_node_blocks(call, parse_hosts(name) if name else []))
    elif entity.startswith("res"):
        blocks = list(reservations.show(call, name))
        if not blocks:
            call.print("No reservations in the system")
    elif entity.startswith("conf"):
        call.print(*_config_lines(call))
    elif entity.startswith("hostname"):
        call.print(*parse_hosts(name or call.environment.get("SLURM_JOB_NODELIST", "")))
    elif entity.startswith("hostlist"):
        hosts = parse_hosts(name)
        call.print(
            hostlist.fold(sorted(hosts, key=hostlist.sort_key) if "sorted" in entity else hosts)
        )
    elif entity.startswith("step"):
        steps = map(_step_block, _running_steps(call, name))
        if first := next(steps, None):
            blocks = chain([first], steps)
        elif name:
            raise RequestError(ErrorCode.HOST, f"Job step {printable(name)} not found")
        else:
            call.print("No job steps in the system")
    else:
        raise RequestError(ErrorCode.OPTION, f"invalid entity: {entity} for keyword: show")
    for block in blocks:
        lines = [*map(printable, block)]
        call.print(" ".join(lines) if one_line else "\n   ".join(lines) + "\n")


def _job_blocks(call: Call, name: str) -> Iterator[Block]:
    """Yield the named job or, with no name, every job that is unfinished or has just ended."""
    selections: list[lookup.Selection] | None
    if name:
        ref = values.job_ref(name)
        jobs, [selections] = Job.objects.all(), lookup.with_components([ref], [lookup.find(ref)])
        if privacy.hidden_among(call.user, [selections[0].job_id]):
            raise lookup.unknown_job_error(ref)
    else:
        recent = Q(ended_at=None) | Q(ended_at__gt=call.origin.now - records.MIN_JOB_AGE)
        jobs, selections = Job.objects.filter(recent), None
    for rows in listing.by_job(
        privacy.visible_jobs(call.user, jobs), selections, finished_too=True
    ):
        never_run = job_rows.fold(task for task in rows.loaded if not task.runs)
        for task in chain(never_run, (task for task in rows if task.runs)):
            yield _job_block(JobRecord(task, call), call)


def _job_block(row: JobRecord, call: Call) -> Block:
    job = job_model(row.job)
    spec = privacy.visible_spec(call.user, job)
    request = row.request.spec
    uid = task_facts.unix_uid(job.account)
    group, gid = task_facts.unix_group(job)
    output = row.output_paths
    array = f" ArrayJobId={job.id} ArrayTaskId={row.array_tasks}" if job.array else ""
    array += f" ArrayTaskThrottle={job.array_limit}" if job.array_limit else ""
    leader, offset, id_set = row.het_ids
    component = f" HetJobId={leader} HetJobOffset={offset}" if job.het_size else ""
    eligible = None if row.task.blocked or row.task.holds else job.not_before or job.submitted_at
    explanation = task_facts.explanation(row.task, call.estimator, call.user)
    return [
        f"JobId={row.number}{array}{component} JobName={job.name}",
        *([f"HetJobIdSet={id_set}"] if job.het_size else []),
        f"UserId={job.account}({uid}) GroupId={group}({gid}) MCS_label=N/A",
        f"Priority={row.priority} Nice={-spec.priority} Account={spec.project} "
        f"QOS={spec.qos or '(null)'}",
        f"JobState={row.state} Reason={row.reason} Dependency={row.dependency}",
        f"Requeue={int(spec.rerunnable)} Restarts={row.restarts} BatchFlag=1 Reboot=0 "
        f"ExitCode={row.exit_code}",
        f"RunTime={duration(row.elapsed, full=True)} "
        f"TimeLimit={duration(row.time_limit, full=True)} TimeMin=N/A",
        f"SubmitTime={timestamp(call, job.submitted_at)} "
        f"EligibleTime={timestamp(call, eligible, 'Unknown')}",
        f"StartTime={timestamp(call, row.starts_at, 'Unknown')} "
        f"EndTime={timestamp(call, row.ends_at, 'Unknown')} Deadline=N/A",
        f"Partition={row.partition} AllocNode:Sid={spec.submit_host}:0",
        f"ReqNodeList={hostlist.fold(spec.required_hosts) or '(null)'} "
        f"ExcNodeList={hostlist.fold(spec.excluded_hosts) or '(null)'}",
        f"NodeList={row.nodes}",
        *([f"BatchHost={row.attempt.node_name}"] if row.attempt else []),
        f"NumNodes={row.node_count} NumCPUs={row.cpus} NumTasks={request.chunk_count} "
        f"CPUs/Task={request.chunks[0].ncpus} ReqB:S:C:T=0:{request.sockets_per_node}:"
        f"{request.cores_per_socket or '*'}:{request.threads_per_core or '*'}",
        f"TRES={row.tres}",
        f"MinCPUsNode={request.chunks[0].ncpus} "
        f"MinMemory{'CPU' if request.mem_per_cpu_bytes else 'Node'}={row.memory} MinTmpDiskNode=0",
        f"Features={row.features} DelayBoot=00:00:00",
        f"OverSubscribe={'NO' if spec.exclusive else 'OK'} Contiguous=0 "
        "Licenses=(null) Network=(null)",
        *([f"Reservation={spec.reservation}"] if spec.reservation else []),
        *_checkpoint_lines(row, call),
        f"Command={privacy.visible_path(call.user, job, _command(row))}",
        f"WorkDir={spec.workdir}",
        *([f"Container={spec.container}"] if spec.container else []),
        *([f"Comment={spec.labels['comment']}"] if spec.labels.get("comment") else []),
        *([f"SystemComment={explanation}"] if explanation else []),
        f"StdErr={output.stderr}",
        f"StdIn={spec.stdin}",
        f"StdOut={output.stdout}",
        *([f"TresPerNode={row.gres}"] if row.request.ngpus else []),
        *([f"MailUser={','.join(spec.mail_to)}"] if spec.mail_to else []),
    ]


def _running_steps(call: Call, name: str) -> Iterator[JobRecord]:
    named = step_ids.NamedSteps([name] if name else [])
    jobs = privacy.visible_jobs(call.user).filter(state__in=("running", "suspended"))
    listed = listing.by_job(jobs, named.selections if name else None, finished_too=False)
    rows = (JobRecord(task, call) for job in listed for task in job.folded())
    return filter(named.includes, step_rows.running_steps(rows))


def _step_block(row: JobRecord) -> Block:
    uid = task_facts.unix_uid(row.job.account)
    limit = duration(None if row.step == "batch" else row.time_limit, full=True)
    started = timestamp(row.call, row.started_at)
    return [
        f"StepId={row.id} UserId={uid} StartTime={started} TimeLimit={limit}",
        f"State={row.state} Partition={row.partition} NodeList={row.nodes}",
        f"Nodes={row.node_count} CPUs={row.cpus} Tasks={row.usage.tasks} Name={row.name} "
        "Network=(null)",
        f"TRES={row.tres}",
    ]


def _checkpoint_lines(row: JobRecord, call: Call) -> Block:
    """Return a line for a job that takes checkpoints. Slurm has none, so other jobs get none."""
    task = task_model(row.task)
    queue = call.config.queues[call.config.queue_names[task.job.queue_id]]
    plan = checkpointing.choose(task.job.spec, queue.checkpoint, queue.checkpoint_interval_seconds)
    if not plan:
        return []
    method = f"signal:{plan.signal}" if plan.method == "signal" else plan.method
    every = duration(plan.interval_seconds, full=True) if plan.interval_seconds else "NONE"
    last = task.checkpoint if task.checkpoint and task.job.is_open_to(call.user) else "(null)"
    return [f"Checkpoint={method} CheckpointEvery={every} LastCheckpoint={last}"]


def _command(row: JobRecord) -> str:
    spec = row.job.spec
    if spec.command in ("wrap", "sbatch", "STDIN"):
        return "(null)"
    return spec.command if spec.command.startswith("/") else f"{spec.submit_dir}/{spec.command}"


def _partition_blocks(call: Call, name: str) -> Iterator[Block]:
    if name and name not in call.config.queues:
        raise RequestError(ErrorCode.QUEUE, f"Partition {name} not found")
    usages = load_nodes()
    shows_all = call.user.is_superuser or bool({"-a", "--all"} & set(call.arguments))
    listed = (queue for queue in call.config.queues.values() if shows_all or not queue.hidden)
    for queue in [call.config.queues[name]] if name else listed:
        yield _partition_block(
            queue, [usages[host.id] for host in call.config.hosts_of(queue.name)], call
        )


def _partition_block(queue: Queue, usages: list[NodeUsage], call: Call) -> Block:
    cpus = sum(usage.cpus for usage in usages)
    memory = sum(usage.mem_bytes for usage in usages)
    offered = [name for name, qos in call.config.qos.items() if is_offered_in(qos, queue.name)]
    default_seconds = queue.default_walltime_seconds
    default_time = duration(default_seconds, full=True) if default_seconds else "NONE"
    return [
        f"PartitionName={queue.name}",
        f"AllowGroups={','.join(queue.unix_groups) or 'ALL'} AllowAccounts=ALL "
        f"AllowQos={'ALL' if len(offered) == len(call.config.qos) else ','.join(offered)}",
        f"AllocNodes=ALL Default={'YES' if queue == call.config.default_queue else 'NO'} QoS=N/A",
        f"DefaultTime={default_time} DisableRootJobs=NO ExclusiveUser=NO GraceTime=0 "
        f"Hidden={'YES' if queue.hidden else 'NO'}",
        f"OverSubscribe={'EXCLUSIVE' if queue.exclusive else 'NO'}",
        f"MaxNodes=UNLIMITED MaxTime={duration(sinfo.max_time(queue, call), full=True)} MinNodes=0 "
        "LLN=NO MaxCPUsPerNode=UNLIMITED",
        f"Nodes={hostlist.fold(usage.node.name for usage in usages)}",
        f"State={sinfo.queue_state(queue)} TotalCPUs={cpus} TotalNodes={len(usages)} "
        "SelectTypeParameters=NONE",
        _memory_terms(queue),
        f"TRES=cpu={cpus},mem={formatting.size(memory)},node={len(usages)},billing={cpus}",
    ]


def _memory_terms(queue: Queue) -> str:
    default = ("DefMemPerCPU", queue.default_mem_per_core_bytes)
    terms = [default if default[1] else ("DefMemPerNode", None)]
    if queue.max_mem_per_core_bytes:
        terms.append(("MaxMemPerCPU", queue.max_mem_per_core_bytes))
    if queue.max_mem_per_node_bytes or not queue.max_mem_per_core_bytes:
        terms.append(("MaxMemPerNode", queue.max_mem_per_node_bytes))
    return " ".join(f"{name}={size >> 20 if size else 'UNLIMITED'}" for name, size in terms)


def _node_blocks(call: Call, names: list[str]) -> Iterator[Block]:
    usages = {usage.node.name: usage for usage in load_nodes(names).values()}
    config = call.config
    members = {queue: {host.id for host in config.hosts_of(queue)} for queue in config.queues}
    for name in names or usages:
        if name not in usages:
            raise RequestError(ErrorCode.HOST, f"Node {name} not found")
        usage = usages[name]
        node = usage.node
        features = ",".join(node.features) or "(null)"
        queues = [queue for queue, ids in members.items() if node.pk in ids]
        state = sinfo.node_state(usage)
        state = {"drained": "idle+drain", "draining": "mixed+drain"}.get(state, state)
        sockets, cores, threads = usage.topology
        gpus = usage.gpus_by_type
        all_gpus = formatting.gpu_tres(node.total_gpus, node.gpus_by_type)
        used_gpus = formatting.gpu_tres(usage.used["gpus"], {n: gpus[n][1] for n in gpus})
        used = f"cpu={usage.used['cpus']},mem={formatting.size(usage.used['mem'])}{used_gpus}"
        yield [
            f"NodeName={name} Arch={node.facts.get('arch', 'N/A')} CoresPerSocket={cores}",
            f"CPUAlloc={usage.used['cpus']} CPUEfctv={usage.cpus} CPUTot={usage.cpus} "
            f"CPULoad={usage.load or 0:.2f}",
            f"AvailableFeatures={features}",
            f"ActiveFeatures={features}",
            f"Gres={sinfo.gres(usage)}",
            f"NodeAddr={name} NodeHostName={node.facts.get('hostname', name)}",
            f"RealMemory={usage.mem_bytes // MB} AllocMem={usage.used['mem'] // MB} "
            f"FreeMem={node.facts.get('mem_free', 0) // MB} Sockets={sockets} Boards=1",
            f"State={state.upper()} ThreadsPerCore={threads} TmpDisk=0 Weight={node.weight}",
            f"Partitions={','.join(queues)}",
            f"CfgTRES=cpu={usage.cpus},mem={formatting.size(usage.mem_bytes)},"
            f"billing={usage.cpus}{all_gpus}",
            f"AllocTRES={used if usage.used['mem'] else ''}",
            *([f"Reason={sinfo.node_reason(usage)}"] if node.problem else []),
        ]


def _config_lines(call: Call) -> list[str]:
    site = call.config.site
    parameters = {
        "AccountingStorageType": "accounting_storage/slurmdbd",  # So tools will use sacct.
        "ClusterName": site.name,
        "KillWait": f"{site.kill_delay_seconds} sec",
        "MaxArraySize": site.max_array_size,
        "MinJobAge": f"{records.MIN_JOB_AGE.seconds} sec",
        "SelectType": "select/cons_tres",
        "SLURM_VERSION": "22.05.8",
        "SlurmdTimeout": f"{site.node_grace_seconds} sec",
    }
    heading = f"Configuration data as of {timestamp(call, call.origin.now)}"
    return [heading, *(f"{name:<23} = {value}" for name, value in parameters.items())]
