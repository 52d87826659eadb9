"""The end of a seed: with every fault healed and every restriction lifted, all jobs must finish."""

from scheduling.models import Task
from tests.simulation import admins, faults
from tests.simulation.checks import idle
from tests.simulation.records import Violation
from tests.simulation.world import ADMIN

MAX_PASSES = 5000  # At one moment. A scheduler that needs more is going round in circles.
# Longer than any walltime, deferral or reservation, together with all the steps of the clock.
MAX_SECONDS_WITHOUT_PROGRESS = 3 * 86400
# The admin's command for the tasks that would stay in each state for ever.
REMEDIES = {"held": "scontrol release", "suspended": "scontrol resume", "error": "qmod -cj"}


def finish_all_jobs(world):
    faults.heal(world)
    settle(world)
    admins.lift_restrictions(world)
    if world.random.random() < 0.5:
        admins.delete_all_reservations(world)
    seconds = 0
    while world.live_job_ids or any(node.runs for node in _linked_nodes(world)):
        before = world.checks.snapshot.tasks
        remedy_stuck_tasks(world)
        world.note(f"{30 + seconds} s pass")
        world.advance(30 + seconds)
        settle(world)
        admins.resume_nodes(world)  # A report of a failed prolog may have been on its way.
        seconds = 0 if world.checks.snapshot.tasks != before else 2 * seconds + 30
        if seconds > MAX_SECONDS_WITHOUT_PROGRESS:
            raise Violation(f"these tasks never finish: {list(before.values())[:5]}")
    world.advance(60)
    settle(world)
    for node in _linked_nodes(world):
        if node.results:
            raise Violation(f"node {node.id} was never told to forget {list(node.results)}")


def _linked_nodes(world):
    return [world.node(node_id) for node_id in world.leader.links.connections]


def settle(world):
    """Run passes until the scheduler and the nodes have no more to do at this moment."""
    for _ in range(MAX_PASSES):
        world.exchange_messages()
        world.note("pass")
        world.run_pass()
        world.check()
        leader = world.leader
        if leader.scheduler and not (
            leader.links.has_messages or leader.scheduler.has_unfinished_work
        ):
            idle.check(world)
            return
    raise Violation(f"the scheduler is still busy after {MAX_PASSES} passes")


def remedy_stuck_tasks(world):
    live_tasks = Task.objects.filter(ended_at=None)
    for state, command in REMEDIES.items():
        if jobs := _jobs_with(world, live_tasks.filter(state=state)):
            for job in jobs:
                for component in job.components:
                    component.held.clear()
                    component.commands_begun += 1  # A hold that is under way promises nothing.
            world.command(ADMIN, f"{command} {' '.join(str(job.id) for job in jobs)}")
    # As in Slurm, a job whose dependency can never be met waits until it is cancelled.
    for task in live_tasks.filter(state="blocked", cause="dependency").order_by("id"):
        job = world.records.jobs[task.job_id]
        world.checks.jobs.check_dependency_has_failed(job)
        job.may_be_cancelled = True
        tasks = f"_[{task.indices}]" if job.request.tasks else ""
        world.command(ADMIN, f"scancel {job.id}{tasks}")
    world.check()


def _jobs_with(world, tasks):
    return [world.records.jobs[pk] for pk in sorted(set(tasks.values_list("job", flat=True)))]
