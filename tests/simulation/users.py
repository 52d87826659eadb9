"""What users do: submitting jobs and acting on them, and noting what they were told."""

import dataclasses
import re
from contextlib import contextmanager, suppress

from django.contrib.auth.models import User

from scheduling.config import cluster_config
from scheduling.core.errors import RequestError
from scheduling.lifecycle import job_request
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.submit import submit, submitted_already
from tests.simulation.admins import change_something
from tests.simulation.job_requests import SINGLETON_NAME, Dependency, random_request, random_targets
from tests.simulation.processes import Crash
from tests.simulation.records import Violation
from tests.simulation.world import ADMIN, QUEUES, USERS

# For each action, the commands that ask for it. `{job}` is a job, or one of its tasks.
CANCEL = ("scancel {job}", "qdel {job}")
FORCED_CANCEL = ("qdel -W force {job}", "qdel -f {job}")
CANCEL_ALL = ("scancel -u {owner}", "qdel -u {owner}")
HOLD = ("scontrol hold {job}", "qhold {job}")
RELEASE = ("scontrol release {job}", "qrls {job}")
REQUEUE = (
    "scontrol requeue {job}",
    "scontrol requeuehold {job}",
    "scontrol migrate {job}",
    "qrerun {job}",
    "qrerun -W force {job}",
    "qmod -rj {job}",
    "qmod -f -rj {job}",
)
SUSPEND_OR_SIGNAL = (
    "scontrol suspend {job}",
    "qsig -s suspend {job}",
    "qmod -sj {job}",
    "scontrol resume {job}",
    "qsig -s resume {job}",
    "qmod -usj {job}",
    "scancel -s USR1 -f {job}",
    "qsig -s USR2 {job}",
)
ALTER = (
    "scontrol update JobId={job} TimeLimit={number}",
    "scontrol update JobId={job} CPUsPerTask={number}",
    "scontrol update JobId={job} Partition={queue}",
    "scontrol update JobId={job} Account={project}",
    "scontrol update JobId={job} Nice={number}",
    "qalter -l walltime=00:0{number}:00 {job}",
    "qalter -l h_rt={number}00 {job}",
)


# Submitting


def submit_by_command(world):
    """Submit one job with sbatch or qsub, from a login host or from within a running job."""
    parents = world.records.parents
    parent = parents.pop() if parents else None
    variables, was_cancelled = {}, False
    if parent and not parent.result:
        script = parent.job.script._replace(generations=parent.job.script.generations - 1)
        request = dataclasses.replace(parent.job.request, script=script, tasks=0, tasks_at_once=0)
        variables = {**parent.request["environment"], "FAIRWAY_JOB_ATTEMPT": parent.attempt_id}
        was_cancelled = parent.index in parent.job.cancelled
    else:
        request = random_request(world, world.random.choice(USERS), variety=1)
    arguments = (request.owner, request.command, request.text, _new_key(world))
    done = world.until_answered(lambda: world.command(*arguments, **variables), change_something)
    if done.returncode == 0:
        if was_cancelled and parent.request["script_environment"]["FAIRWAY_JOB_QUEUE"] != "cancels":
            raise Violation(f"job {parent.job.id} was cancelled, and has submitted another")
        world.records.accept(int(re.search(r"\d+", done.stdout)[0]), request)


def submit_burst(world):
    """Submit many jobs in one call, as the API does."""
    random, profile = world.random, world.profile
    owner = random.choice(USERS)
    kinds = [random_request(world, owner, profile.burst_variety) for _ in range(3)]
    most = max(profile.burst_jobs // len(kinds), 1)
    counts = [random.randint(1, max(most // _weight(request), 1)) for request in kinds]
    world.note(
        f"{owner} submits {[*zip(counts, (each.text.rstrip() for each in kinds), strict=True)]}"
    )
    requests = [request for request, count in zip(kinds, counts, strict=True) for _ in range(count)]
    key = _new_key(world)

    def call():
        with suppress(Crash):
            return world.call(_submit_together, owner, requests, key)

    try:
        jobs = world.until_answered(call, change_something)
    except RequestError as refusal:
        world.note(f"  refused: {refusal}")
    else:
        world.note(f"  accepted as {jobs[0].id} to {jobs[-1].id}")
        for job, request in zip(jobs, requests, strict=True):
            world.records.accept(job.id, request)


def _weight(request):
    """Return how many plain jobs take as long to get through the site as this one."""
    is_serial = request.licences or request.gpus or request.name == SINGLETON_NAME
    own = request.cores * request.nodes * len(request.indices) * (20 if is_serial else 1)
    return own + sum(map(_weight, request.later_components))


def _submit_together(owner_name, requests, key):
    owner = User.objects.get(username=owner_name)
    config = cluster_config.current()
    admitted = {}
    if earlier := submitted_already(owner, key, len(requests)):
        return earlier
    for request in dict.fromkeys(requests):
        submission = job_request.to_submission(job_request.JobRequest(request.text), config)
        admitted[request] = (submission, admit(submission, owner, config))
    return submit([admitted[request] for request in requests], owner, "head", key)


def _new_key(world):
    return f"{world.random.getrandbits(64):x}"


# Acting on jobs


class Selection:
    """The tasks that a command names, and the user who runs it."""

    def __init__(self, world, jobs, may_name_tasks=True):
        random = world.random
        self.world = world
        self.jobs = list(dict.fromkeys(each for job in jobs for each in job.components))
        self.owner = jobs[0].request.owner
        self.user = ADMIN if random.random() < 0.25 else self.owner
        self.tasks = {job: set(job.request.indices) for job in self.jobs}
        self.text = " ".join(str(job.id) for job in jobs)
        if may_name_tasks and len(jobs) == 1 and jobs[0].request.tasks and random.random() < 0.5:
            indices = jobs[0].request.indices
            chosen = random.sample(indices, random.choice((1, 1, len(indices) // 2)))
            self.tasks = {jobs[0]: set(chosen)}
            self.text = " ".join(f"{jobs[0].id}_{index}" for index in chosen)

    def run(self, lines, **values):
        """Run one of these commands, and return the tasks for which its success is a promise."""
        line = self.world.random.choice(lines).format(job=self.text, owner=self.owner, **values)
        with self._noting_overlaps() as undisturbed:
            done = self.world.command(self.user, line)
        has_succeeded = done and done.returncode == 0
        return {job: self.tasks[job] for job in undisturbed} if has_succeeded else {}

    @contextmanager
    def _noting_overlaps(self):
        """Yield a list that, after the block, has the jobs that no other command has named."""
        for job in self.jobs:
            job.commands_begun += 1
            job.commands_running += 1
        begun = {job: job.commands_begun for job in self.jobs}
        undisturbed = []
        yield undisturbed
        for job in self.jobs:
            job.commands_running -= 1
            if job.commands_begun == begun[job] and not job.commands_running:
                undisturbed.append(job)


def cancel(selection, lines=CANCEL):
    for job in selection.jobs:
        job.may_be_cancelled = True
    for job, indices in selection.run(lines).items():
        job.cancelled |= indices


def cancel_by_force(selection):
    cancel(selection, FORCED_CANCEL)


def cancel_all(selection):
    world = selection.world
    if jobs := _jobs_of(world, selection.owner):
        # It may also cancel jobs that are submitted or requeued while it runs.
        world.records.owners_cancelling_all.append(selection.owner)
        cancel(Selection(world, jobs, may_name_tasks=False), CANCEL_ALL)
        world.check()
        for job in _jobs_of(world, selection.owner):  # One that runs ends only later.
            job.may_be_cancelled = True
        world.records.owners_cancelling_all.pop()


def hold(selection):
    for job, indices in selection.run(HOLD).items():
        job.held |= indices


def release(selection):
    for job, indices in selection.tasks.items():
        job.held -= indices
    selection.run(RELEASE)


def requeue(selection):
    line = selection.world.random.choice(REQUEUE)
    for job, indices in selection.tasks.items():
        job.may_be_requeued = True
        job.may_be_forced |= " -f " in line
        if line.startswith("scontrol requeue"):  # It also brings back a task that has finished.
            job.cancelled -= indices
            job.held -= indices
    selection.run([line])


def suspend_or_signal(selection):
    selection.run(SUSPEND_OR_SIGNAL)


def alter(selection):
    world = selection.world
    Selection(world, selection.jobs[:1], may_name_tasks=False).run(
        ALTER,
        number=world.random.randint(1, 9),
        queue=world.random.choice(list(QUEUES)),
        project=world.random.choice(world.projects_of(selection.owner)),
    )


def alter_dependency(selection):
    world, job = selection.world, selection.jobs[0]  # It is a first component, if it is any.
    dependency = Dependency(
        world.random.choice(("afterok", "afterany")), random_targets(world) or (job.id,)
    )
    job.dependency = None
    job.may_be_cancelled = True
    line = "scontrol update JobId={job} Dependency={dependency}"
    changed = Selection(world, [job], may_name_tasks=False).run([line], dependency=dependency)
    if changed and not job.last_attempts:
        job.dependency = dependency


# Each action, and how often it is chosen.
ACTIONS = {
    cancel: 4,
    cancel_by_force: 2,
    cancel_all: 0.5,
    hold: 3,
    release: 4,
    requeue: 6,
    suspend_or_signal: 5,
    alter: 5,
    alter_dependency: 1,
}


def control_jobs(world):
    """Act on one job, or on several jobs of one user."""
    random = world.random
    if job := world.pick_job():
        jobs = [job]
        if random.random() < 0.25:
            others = _jobs_of(world, job.request.owner)
            jobs = random.sample(others, min(len(others), random.randint(2, 12))) or jobs
        action = world.choose(ACTIONS)
        action(Selection(world, jobs))


def _jobs_of(world, owner):
    jobs = (world.records.jobs[job_id] for job_id in world.live_job_ids)
    return [job for job in jobs if job.request.owner == owner]
