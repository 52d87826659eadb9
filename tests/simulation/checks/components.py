"""The components of a heterogeneous job start together, and none runs or waits alone."""

from tests.simulation.records import Violation


def check_starts(records, snapshot):
    """Whatever commit gives one component its cores gives all of them theirs."""
    for attempts in (snapshot.new_attempts, snapshot.resumed_attempts):
        job_ids = {attempt.job_id for attempt in attempts}
        # A preemption that is carried out in slices may have reached only some components.
        unpreempted = {each.job_id for each in snapshot.attempts.values() if not each.preempted}
        expected = job_ids if attempts is snapshot.new_attempts else unpreempted
        for job_id in job_ids:
            if missing := [c.id for c in records.jobs[job_id].components if c.id not in expected]:
                raise Violation(f"job {job_id} has got its cores without the components {missing}")


def check_idle(records, snapshot):
    """Once the loop is idle, the components are all in the same phase, or on their way to it."""
    tasks = {task.job_id: task for task in snapshot.tasks.values()}
    attempts = {attempt.job_id: attempt for attempt in snapshot.attempts.values()}

    def phase(job):
        if not (attempt := attempts.get(job.id)):
            return "waiting" if job.id in tasks else "over"
        if attempt.stop_cause:
            return "waiting" if attempt.stop_cause == "requeue" else "over"
        return "suspended" if tasks[job.id].state == "suspended" else "running"

    for job_id in tasks:
        components = records.jobs[job_id].components
        if len(set(phases := [*map(phase, components)])) > 1:
            raise Violation(f"the components of job {components[0].id} are {phases}")
