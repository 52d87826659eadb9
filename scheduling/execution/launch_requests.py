"""Building the messages that make a node start, stop or suspend a committed attempt.

`launch_message` is where a `JobSpec` field that acts on the node is passed to the agent.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from django.conf import settings
from django.utils.crypto import salted_hmac

from nodes.agent.protocol import (
    FREE_STAGING_SECONDS,
    Checkpointing,
    EarlySignal,
    LaunchRequest,
    Message,
    Output,
    Paths,
    PayloadFields,
    add_payload,
)
from nodes.models import Node
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.jobspec import JobSpec
from scheduling.core.states import State
from scheduling.dialects import containers, job_environment, mpi
from scheduling.dialects.base import RunContext
from scheduling.dialects.slurm.components import group_variables
from scheduling.lifecycle import launch_failures, migration
from scheduling.models import Attempt, Payload, Site, Task


def run_context(task: Task, site: Site, arch: str = "", position: int = 0) -> RunContext:
    """Return the values from which a task's variables and output paths are filled in.

    If the task has no attempt, the values that only an attempt has are empty.
    """
    job, attempt = task.job, task.attempt
    return RunContext(
        job=job.id,
        number=task.number or job.id,
        index=task.index,
        server=site.name,
        user=job.account,
        queue=attempt.queue if attempt else "",
        project=job.spec.project,
        parallel_environment=attempt.parallel_environment if attempt else "",
        arch=arch,
        shares=attempt.shares if attempt else [],
        restarts=max(task.runs - 1, 0),
        position=position,
    )


def component_variables(components: Sequence[Attempt], site: Site) -> dict[str, str]:
    """Return SLURM_HET_SIZE and SLURM_*_HET_GROUP_N, or nothing for a job with no components."""
    runs = [(attempt.job.spec, run_context(attempt.task, site)) for attempt in components]
    own = [job_environment.build(spec, run, also="slurm").variables for spec, run in runs]
    return group_variables(own) if own else {}


def stop_token(attempt: Attempt, config: ClusterConfig) -> str:
    """Return the secret that a stop request for this attempt must carry.

    Other users cannot predict it, and so cannot stop the job through a directory that they share.
    """
    return salted_hmac("stop", f"{config.site.key} {attempt.pk} {attempt.epoch}").hexdigest()[:20]


def launch_paths(ended: Attempt, config: ClusterConfig) -> Paths:
    """Return the working directory and output paths that an ended attempt was launched with."""
    spec = ended.request.spec
    run = replace(run_context(ended.task, config.site), shares=ended.shares)
    stdout, stderr = job_environment.output_paths(spec, run)
    return Paths(workdir=spec.workdir, stdout=_output(stdout), stderr=stderr and _output(stderr))


def payload_key(attempt: Attempt, node_id: int) -> str:
    """Return a name for `payload_fields`, which the tasks of an array share."""
    part = "first" if node_id == attempt.placement[0]["node"] else "other"
    return f"{attempt.job_id}.{attempt.epoch}.{part}"


def job_id_in(key: str) -> int:
    """Return the id of the job that a `payload_key` belongs to."""
    return int(key.partition(".")[0])


def payload_fields(attempt: Attempt, node_id: int, payload: Payload) -> PayloadFields:
    """Return what a node needs of a job's payload. Only the first node gets the script."""
    if damage := payload.launch.get("damaged"):
        raise ValueError(f"its arguments and variables cannot be read: {damage}")
    spec = attempt.job.spec
    is_first_node = node_id == attempt.placement[0]["node"]
    names_submit_dir = any(name in payload.script for name in job_environment.SUBMIT_DIR_VARIABLES)
    may_enter = names_submit_dir or spec.dialect == "pbs"  # A PBS job starts in its owner's home.
    return PayloadFields(
        script=payload.script if is_first_node else "",
        arguments=payload.launch["arguments"] if is_first_node else [],
        environment=payload.launch["environment"],
        named=payload.launch["named"],
        # PBS and Grid Engine replace even a TMPDIR that was passed by name.
        named_tmpdir=payload.launch["named"].get("TMPDIR", "") if spec.dialect == "slurm" else "",
        submit_dir=spec.submit_dir if may_enter and spec.submit_dir != spec.workdir else "",
        names_submit_dir=names_submit_dir,
    )


def launch_message(
    attempt: Attempt,
    node_id: int,
    payload: Payload | None,
    config: ClusterConfig,
    components: Sequence[Attempt] = (),
) -> Message:
    """Return the message that starts an attempt on one of its nodes.

    Without `payload`, the message has the key by which the agent fetches that. `components` are
    the attempts of all the components, if the job is heterogeneous.
    """
    job = attempt.job
    spec = job.spec
    site = config.site
    node = config.nodes[node_id]
    position = attempt.node_ids.index(node_id)
    run = run_context(attempt.task, site, node.facts.get("arch", ""), position)
    label = str(job.id) if run.index is None else f"{job.id}.{run.index}"
    # Other users cannot predict the token, and so cannot create the job's TMPDIR first.
    token = salted_hmac("tmpdir", f"{site.key} {attempt.pk} {attempt.epoch}").hexdigest()[:8]
    is_first_node = position == 0
    directions = {request.direction for request in spec.staging if is_first_node}
    setting = job_environment.build(spec, run)
    node_ids = [pk for each in components or [attempt] for pk in each.node_ids]
    setting.variables.update(_mpi_workarounds([*filter(None, map(config.nodes.get, node_ids))]))
    setting.variables.update(component_variables(components, site))
    stdout, stderr = job_environment.output_paths(spec, run)
    has_mixed_gpus = node_id in config.cluster.mixed_gpus
    request = LaunchRequest(
        attempt=attempt.pk,
        incarnation=attempt.placement[position]["incarnation"],
        label=f"{label}.{token}",
        number=run.number,
        runs_once=not spec.rerunnable,
        # Each other component counts as a node, so that even a lone node waits for `go`.
        nodes=len(run.shares) + max(job.het_size - 1, 0),
        position=position,
        interactive=bool(spec.interactive) and is_first_node,
        in_browser=spec.interactive == "browser",
        account=job.account,
        allow_system_account=job.owner_id == config.site.operator_id,
        group=spec.group,
        group_is_required=spec.group_is_required,
        submit_gid=spec.submit_gid,
        ncpus=run.here.ncpus,
        mem_bytes=run.here.mem_bytes,
        ngpus=run.here.ngpus,
        max_processes=site.max_processes,
        node_cpus=node.total_cpus or 0,
        cpus_per_core=spec.cpus_per_core,
        one_thread=spec.uses_one_thread or spec.tasks_per_core == 1,
        spreads_cpus=spec.hint == "memory_bound",
        cpus_per_socket=spec.tasks_per_socket * (spec.chunks[0].ncpus or 1) // spec.cpus_per_core,
        gpus_per_socket=spec.gpus_per_socket,
        node_gpus=max(node.total_gpus, run.here.ngpus),
        node_gpu_types=node.type_of_each_gpu if has_mixed_gpus else [],
        gpu_types=attempt.gpu_types_on(position) if has_mixed_gpus else [],
        gpu_devices=node.listed_gpu_devices,
        walltime_seconds=attempt.walltime_seconds,
        stop_signal=spec.stop_signal,
        kill_delay_seconds=config.site.kill_delay_seconds,
        early_signals=_early_signals(spec, attempt.walltime_seconds),
        rlimits=job_environment.process_limits(spec, run),
        submit_limits=spec.submit_limits,
        submit_limits_only_raise=spec.submit_limits_only_raise,
        payload_key="" if payload else payload_key(attempt, node_id),
        scratch=node.scratch,
        named_tmpdir="",
        script="",
        interpreter=spec.interpreter,
        arguments=[],
        environment=setting.variables,
        node_environment=setting.node_variables,
        own_variables=[
            *job_environment.PER_NODE_VARIABLES,
            *_node_local_variables(setting.node_variables),
        ],
        login=spec.login_environment,
        commands=str(settings.COMMANDS_DIR) if node.local else "",
        container=containers.image_of_script(spec),
        files=setting.files,
        workdir=spec.workdir,
        submit_dir="",
        names_submit_dir=False,
        umask=spec.umask,
        stdin=job_environment.fill_path(spec.stdin, spec, run),
        stdout=_output(stdout),
        stderr=stderr and _output(stderr),
        append=spec.append or run.restarts > 0,
        sandbox=spec.sandbox,
        private_tmp=site.private_tmp,
        named_paths=_named_paths(spec) if site.private_tmp else [],
        node_addresses=_node_addresses(attempt, config) if site.ssh_needs_job else {},
        shared_files=node.shared_files,
        expected_directories=[spec.workdir, spec.submit_dir] if directions else [],
        cautious=launch_failures.is_cautious(attempt.task),
        stop_token=stop_token(attempt, config),
        predecessors=[],  # The scheduler fills these in: it knows which nodes are connected.
        free_staging_seconds=FREE_STAGING_SECONDS,
        stages_in="in" in directions,
        stages_out="out" in directions,
        checkpoint=_checkpointing(attempt, label, config) if is_first_node else None,
        harvested=node.harvest,
        prolog=site.prolog,
        epilog=site.epilog,
        script_seconds=site.script_time_limit_seconds,
        script_environment={
            "FAIRWAY_NODE": node.name,
            "FAIRWAY_JOB_ID": label,
            "FAIRWAY_JOB_USER": job.account,
            "FAIRWAY_JOB_PROJECT": run.project,
            "FAIRWAY_JOB_QUEUE": run.queue,
            "FAIRWAY_JOB_NODES": " ".join(share.node for share in run.shares),
        },
        notes=setting.notes,
    )
    if payload:
        add_payload(request, payload_fields(attempt, node_id, payload))
    return {"type": "start", **request}


def _named_paths(spec: JobSpec) -> list[str]:
    """Return the paths that a job with a private /tmp must still reach.

    Staging copies files from outside the job, so the job must share every directory above them.
    """
    staged = {str(path) for each in spec.staging for path in PurePosixPath(each.job_path).parents}
    paths = [spec.submit_dir, containers.image_of(spec), *sorted(staged)]
    return [path for path in paths if path.startswith(("/", "~"))]


def _node_addresses(attempt: Attempt, config: ClusterConfig) -> dict[str, str]:
    nodes = (config.nodes[pk] for pk in attempt.node_ids)
    return {node.name: node.facts.get("address", "") for node in nodes}


def _mpi_workarounds(nodes: list[Node]) -> dict[str, str]:
    """Return the variables that Open MPI needs to run on these particular nodes."""
    variables: dict[str, str] = {}
    for node in nodes:
        # Open MPI 5 refuses to bind two ranks to one core.
        cores = node.facts.get("cores", node.facts.get("cpus"))
        is_oversubscribed = cores and (node.total_cpus or 0) > cores
        # An agent without root uses a systemd user scope, which has no cpuset either.
        lacks_cpuset = node.facts.get("confinement") == "none" or not node.facts.get("root")
        if is_oversubscribed or lacks_cpuset:
            variables.update(mpi.UNBOUND)
    hostnames = {node.facts.get("hostname") for node in nodes}
    if len(hostnames) < len(nodes):  # Open MPI names its shared memory after the host.
        variables["OMPI_MCA_btl"] = "^vader,sm"
    return variables


def _checkpointing(attempt: Attempt, label: str, config: ClusterConfig) -> Checkpointing | None:
    """Return how the agent is to checkpoint the attempt, or None if it takes no checkpoints."""
    if not (chosen := migration.checkpointing_of(attempt, config)):
        return None
    site = config.site
    directory = site.checkpoint_directory.replace("{user}", attempt.job.account).rstrip("/")
    latest = attempt.task.checkpoint  # The site's directory may have changed since.
    node = config.nodes[attempt.node_ids[0]]
    key = salted_hmac("checkpoint", f"{site.key} {label}", algorithm="sha256").hexdigest()
    return Checkpointing(
        method=chosen.method,
        signal=chosen.signal,
        directory=latest.rpartition("/")[0] or f"{directory}/{label}-{site.key}",
        key=key if chosen.method == "criu" and node.facts.get("criu") else "",
        interval_seconds=chosen.interval_seconds,
        time_limit_seconds=site.checkpoint_time_limit_seconds,
        has_one=bool(latest),
    )


def _node_local_variables(places: dict[str, tuple[str, str]]) -> list[str]:
    """Return the names of the variables whose values are paths that differ from node to node."""
    return [name for name, (place, _) in places.items() if place in ("tmpdir", "jobdir", "bin")]


def _output(target: job_environment.OutputPath) -> Output:
    return Output(path=target.path, name_in_directory=target.name_in_directory)


def _early_signals(spec: JobSpec, walltime: int | None) -> list[EarlySignal]:
    if not walltime:
        return []
    return [
        EarlySignal(
            signal=warning.signal,
            seconds_before=walltime - warning.seconds if warning.from_start else warning.seconds,
            scope=warning.scope,
        )
        for warning in spec.warning_signals
    ]


def desired_state_messages(attempt: Attempt) -> list[Message]:
    """Return the messages that bring an open attempt into the state that was asked for.

    Sending them more than once does no harm.
    """
    if attempt.stop_cause:
        takes_checkpoint = attempt.stop_cause == "requeue" or attempt.preempt_how == "cancel"
        # To the node, the failure of another component is a cancel.
        cause = "cancelled" if attempt.stop_cause == "failed" else attempt.stop_cause
        stop = {"type": "stop", "attempt": attempt.pk, "cause": cause}
        return [{**stop, "checkpoint": takes_checkpoint}]
    return [
        {
            "type": "suspend" if attempt.task.state == State.SUSPENDED else "resume",
            "attempt": attempt.pk,
            "frees_cpus": attempt.preempted,
            "by_choice": attempt.is_suspended_by_choice,
        },
        {"type": "walltime", "attempt": attempt.pk, "seconds": attempt.walltime_seconds},
    ]
