"""From a committed attempt to what its node is told."""

from django.conf import settings

from nodes.agent.protocol import EarlySignal, Message, Order, Output
from scheduling.dialects import running
from scheduling.dialects.base import Run
from scheduling.dialects.spec import JobSpec
from scheduling.models import Attempt, Payload, Site, Task
from scheduling.site_view import SiteView
from scheduling.states import State


def run_of(task: Task, site: Site, arch: str = "") -> Run:
    """With no attempt, as much of it as is known."""
    job, attempt = task.job, task.attempt
    return Run(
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
    )


def start(attempt: Attempt, payload: Payload, view: SiteView) -> Message:
    job, spec, node = attempt.job, attempt.job.spec, view.nodes[attempt.node_id]
    run = run_of(attempt.task, view.site, node.facts.get("arch", ""))
    setting = running.setting(spec, run)
    stdout, stderr = running.outputs(spec, run)
    order = Order(
        attempt=attempt.pk,
        label=str(job.id) if run.index is None else f"{job.id}.{run.index}",
        account=job.account,
        allow_system_account=job.owner_id == view.site.operator_id,
        ncpus=run.shares[0].ncpus,
        mem_bytes=run.shares[0].mem_bytes,
        walltime_seconds=attempt.walltime_seconds,
        stop_signal=spec.stop_signal,
        kill_delay_seconds=view.site.kill_delay_seconds,
        early_signals=_early_signals(spec, attempt.walltime_seconds),
        rlimits=running.process_limits(spec, run),
        scratch=node.scratch,
        script=payload.script,
        interpreter=spec.interpreter,
        arguments=payload.launch["arguments"],
        environment={
            **payload.launch["environment"],
            **setting.variables,
            **payload.launch["named"],
        },
        node_environment=setting.places,
        extra_path=str(settings.COMMANDS_DIR),
        files=setting.files,
        workdir=spec.workdir,
        umask=spec.umask,
        stdin=running.fill(spec.stdin, spec, run),
        stdout=_output(stdout),
        stderr=stderr and _output(stderr),
        append=spec.append or run.restarts > 0,
        notes=setting.notes,
    )
    return {"type": "start", **order}


def _output(target: running.Target) -> Output:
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


def standing(attempt: Attempt) -> list[Message]:
    """What users have asked of an open attempt. Saying it again does no harm."""
    if attempt.stop_cause:
        return [{"type": "stop", "attempt": attempt.pk, "cause": attempt.stop_cause}]
    suspended = attempt.task.state == State.SUSPENDED
    return [
        {"type": "suspend" if suspended else "resume", "attempt": attempt.pk}
        | {"frees_cpus": attempt.preempted},
        {"type": "walltime", "attempt": attempt.pk, "seconds": attempt.walltime_seconds},
    ]
