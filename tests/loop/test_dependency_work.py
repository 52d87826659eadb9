"""Dependencies cost what changes, are worked off in bounded passes, and survive an interruption."""

import random
from collections import Counter

import pytest

from scheduling.core.errors import RequestError
from scheduling.lifecycle import dependencies
from scheduling.lifecycle import dependency_rules as rules
from scheduling.loop.dependencies import rows, targets, tracker, user_work
from scheduling.models import Dependency, Event, Job
from tests.support.commands import Commands
from tests.support.history import command

KILL = "--kill-on-invalid-dep=yes"


@pytest.fixture
def small_steps(monkeypatch):
    """Each pass takes one step, of one or two rows."""
    monkeypatch.setattr(tracker, "MAX_COST_PER_PASS", 1)
    monkeypatch.setattr(user_work, "ROWS_PER_STEP", 2)
    monkeypatch.setattr(user_work, "JOBS_PER_STEP", 2)
    monkeypatch.setattr(targets, "TASKS_PER_STEP", 2)


@pytest.fixture
def rows_read(monkeypatch):
    """The ids of the dependencies that have been read as models."""
    ids = []
    initialise = Dependency.__init__

    def counting(self, *values, **named):
        initialise(self, *values, **named)
        ids.append(self.pk)

    monkeypatch.setattr(Dependency, "__init__", counting)
    return ids


def run_passes(loop, count=1):
    for _ in range(count):
        loop.scheduler.receive_messages()
        loop.scheduler.run_pass()


def after(kind, jobs):
    return f"-d {kind}:{':'.join(map(str, jobs))}"


def count_states(jobs):
    return Counter(Job.objects.filter(id__in=jobs).values_list("state", flat=True))


@pytest.mark.parametrize("width", [3, 30])
def test_an_end_reads_only_the_dependencies_on_that_job(loop, rows_read, width):
    awaited = [loop.submit("-H") for _ in range(width)]
    wide = [loop.submit(after("afterany", awaited)) for _ in range(2)]
    loop.run_until_idle()
    assert len(rows_read) == 2 * width
    rows_read.clear()
    command("owner", f"scontrol hold {wide[0]}")
    command("owner", f"scontrol update JobId={wide[1]} JobName=other")
    loop.run_until_idle()
    assert rows_read == []
    command("owner", f"scancel {awaited[0]}")
    loop.run_until_idle()
    assert len(rows_read) == 2
    assert loop.job(wide[1]).reason == f"Waiting for job {awaited[1]} to end"
    command("owner", f"scancel {' '.join(map(str, awaited[1:]))}")
    assert loop.states(*wide) == ["held", "running"]
    assert len(rows_read) == 2 * width


def test_the_end_of_a_task_reads_only_the_dependencies_on_that_task(loop, rows_read):
    array = loop.submit("-a 1-10%1")
    dependents = [loop.submit(f"-d afterok:{array}_{index}") for index in range(1, 11)]
    loop.run_until_idle()
    rows_read.clear()
    loop.end(array)
    assert loop.states(*dependents) == ["running"] + ["held"] * 9
    assert len(rows_read) == 1


def test_a_mirrored_dependency_is_read_without_the_earlier_ones(loop, rows_read):
    last = loop.submit("-W depend=on:5", prefix="#PBS")
    firsts = []
    for _ in range(5):
        firsts.append(loop.submit(f"-h -W depend=beforeany:{last}", prefix="#PBS"))
        loop.run_until_idle()
    mirrored = Dependency.objects.filter(mirrored=True).values_list("id", flat=True)
    assert [rows_read.count(pk) for pk in mirrored] == [1] * 5
    for job in firsts:
        assert loop.states(last) == ["held"]
        command("owner", f"qrls {job}")
        loop.run_until_idle()
        loop.end(job)
    assert loop.states(last) == ["running"]


def test_a_cascade_takes_several_passes_and_lets_other_users_in(loop, monkeypatch):
    chain = [loop.submit("-c 1")]
    for _ in range(30):
        chain.append(loop.submit(f"{KILL} -d afterok:{chain[-1]}"))
    loop.run_until_idle()
    monkeypatch.setattr(tracker, "MAX_COST_PER_PASS", 200)
    loop.runs(chain[0])[0].end(exit_code=1)
    run_passes(loop)
    other = loop.submit(f"-d afternotok:{chain[0]}", user="lead")
    run_passes(loop, 2)
    assert loop.job(other).state == "running"
    assert 0 < count_states(chain)["cancelled"] < 15
    assert loop.scheduler.has_unfinished_work
    assert loop.states(*chain[1:]) == ["cancelled"] * 30


@pytest.mark.usefixtures("small_steps")
def test_others_dependents_on_a_job_do_not_delay_its_owners(loop):
    target = loop.submit("-c 1")
    crowd = [loop.submit(f"-H -d afterok:{target}", user="lead") for _ in range(30)]
    own = loop.submit(f"-d afterok:{target}")
    loop.run_until_idle()
    loop.runs(target)[0].end(exit_code=0)
    run_passes(loop, 8)
    assert loop.job(own).state == "running"
    assert Dependency.objects.filter(job__in=crowd, unsettled="").count() < 10


@pytest.mark.usefixtures("small_steps")
@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize("array", ["", "-a 1-3"])
def test_an_end_counts_even_if_the_target_is_requeued_before_it_is_recorded(loop, crash, array):
    target = loop.submit(f"--requeue {array}")
    earlier = [loop.submit(f"{KILL} -d afterok:{target}") for _ in range(6)]
    loop.run_until_idle()
    for run in loop.runs(target):
        run.end(exit_code=1)
    run_passes(loop, 2)
    assert count_states(earlier)["held"] > 3
    command("owner", f"scontrol requeue {target}")
    later = loop.submit(f"{KILL} -d afterok:{target}")
    if crash:
        loop.stop_scheduler()
    assert loop.states(*earlier, later) == ["cancelled"] * 6 + ["held"]
    loop.end(target)
    assert loop.states(later) == ["running"]


@pytest.mark.usefixtures("small_steps")
def test_an_immediate_job_is_not_cancelled_before_its_dependencies_are_read(loop):
    ended = [loop.submit("-H") for _ in range(5)]
    command("owner", "scancel --me")
    waiting = loop.submit("-H")
    free, blocked = (
        loop.submit(f"-now y -hold_jid {','.join(map(str, jobs))}", prefix="#$")
        for jobs in (ended, [*ended, waiting])
    )
    follower = loop.submit(f"-d afterany:{blocked}")
    assert loop.states(free, blocked, follower) == ["running", "cancelled", "running"]


@pytest.mark.usefixtures("small_steps")
@pytest.mark.parametrize("passes", range(0, 10, 2))
def test_dependencies_that_are_replaced_meanwhile_release_nothing(loop, passes):
    old = [loop.submit("-H") for _ in range(3)]
    new = loop.submit("-H")
    job = loop.submit(f"-H {after('afterany', old)}")
    loop.run_until_idle()
    command("owner", f"scancel {' '.join(map(str, old))}")
    run_passes(loop, passes)
    command("owner", f"scontrol update JobId={job} Dependency=afterany:{new}")
    command("owner", f"scontrol release {job}")
    assert loop.states(job) == ["held"]
    assert list(Dependency.objects.values_list("target", flat=True)) == [new]


def test_a_singleton_waits_for_a_namesake_that_the_loop_has_not_loaded(loop):
    older = loop.submit("-H -J same")
    loop.run_until_idle()
    loop.scheduler.dependency_tracker.forget(loop.job(older))
    loop.scheduler.active_jobs.forget(older)
    first, second = (loop.submit("-J same -d singleton") for _ in range(2))
    assert loop.states(first, second) == ["held", "held"]
    command("owner", f"scontrol update JobId={older} JobName=other")
    assert loop.states(first, second) == ["running", "held"]
    loop.end(first)
    assert loop.states(second) == ["running"]


def test_a_cycle_that_closes_while_a_request_is_prepared_is_refused(loop, monkeypatch):
    first, second = loop.submit("-H"), loop.submit("-H")
    third = loop.submit(f"-d afterok:{second}")
    prepare = dependencies.prepare

    def prepare_and_race(job, conditions):
        prepared = prepare(job, conditions)
        if job.id == first:
            command("owner", f"scontrol update JobId={second} Dependency=afterok:{first}")
        return prepared

    monkeypatch.setattr(dependencies, "prepare", prepare_and_race)
    with pytest.raises(AssertionError, match="wait for each other"):
        command("owner", f"scontrol update JobId={first} Dependency=afterok:{third}")
    assert not loop.job(first).dependencies.exists()


def test_mirrored_dependencies_may_not_close_a_cycle_or_pass_their_limit(loop, monkeypatch):
    last, other = loop.submit("-H"), loop.submit("-H")
    first = loop.submit(f"-h -W depend=beforeok:{last}", prefix="#PBS")
    with pytest.raises(AssertionError, match="wait for each other"):
        command("owner", f"qalter -W depend=beforeok:{first} {last}")
    monkeypatch.setattr(dependencies, "MAX_MIRRORED", 1)
    with pytest.raises(RequestError, match="of the kinds `before`"):
        loop.submit(f"-W depend=beforeok:{last}:{other}", prefix="#PBS")
    assert Dependency.objects.count() == 1


def test_names_and_patterns_give_one_dependency_on_each_match(loop, monkeypatch):
    jobs = {name: loop.submit(f"-H -J {name}") for name in ("a", "ab", "abc", "b", "cb")}
    loop.submit("-H -J ab", user="lead")
    job = loop.submit("-hold_jid 'ab*,ab,?b,none,[x]*'", prefix="#$")
    awaited = loop.job(job).dependencies.order_by("id").values_list("target", flat=True)
    assert list(awaited) == [jobs["ab"], jobs["abc"], jobs["cb"]]
    monkeypatch.setattr(dependencies, "MAX_DEPENDENCIES", 2)
    with pytest.raises(RequestError, match="may have 2 dependencies"):
        loop.submit("-hold_jid 'a*'", prefix="#$")


def expected_blocked(job):
    """Judge a job from its stored dependencies, one task and one dependency at a time."""

    def is_met(dependency, index):
        if dependency.task_by_task:
            return index not in dependency.unsettled and index not in dependency.contrary
        return rules.status(dependency) == "met"

    stored = list(job.dependencies.all())
    combine = any if stored and stored[0].alternative else all
    return {index for index in job.spec.indices if not combine(is_met(d, index) for d in stored)}


@pytest.mark.usefixtures("small_steps")
@pytest.mark.parametrize("seed", range(2))
def test_interrupted_work_comes_to_what_the_targets_states_imply(loop, seed):
    rng = random.Random(seed)
    arrays = [loop.submit("-a 1-5%2") for _ in range(2)]
    dependents = []
    loop.run_until_idle()
    for _ in range(14):
        kinds = rng.choices(["afterok", "afternotok", "afterany", "aftercorr"], k=2)
        parts = [f"{kind}:{rng.choice(arrays)}{rng.choice(['', '', '_3'])}" for kind in kinds]
        dependents.append(loop.submit(f"-H -a 1-4 -d {rng.choice(',?').join(parts)}"))
        if runs := loop.runs(rng.choice(arrays))[: rng.randrange(2)]:
            runs[0].end(exit_code=rng.choice([0, 0, 1]))
        if rng.random() < 0.1:
            command("owner", f"scancel -Q {rng.choice(arrays)}_5")
        if rng.random() < 0.15:
            loop.scheduler = type(loop.scheduler)(loop.links.open)
        run_passes(loop, rng.randrange(1, 8))
    loop.run_until_idle()
    for dependency in Dependency.objects.filter(job__tasks__blocked=True).distinct():
        tasks = dependency.target.tasks.all()
        unfinished = {index for task in tasks if not task.is_finished for index in task.indices}
        assert set(dependency.unsettled) == unfinished & set(dependency.awaited)
    for job in map(loop.job, dependents):
        blocked = {index for task in job.tasks.filter(blocked=True) for index in task.indices}
        assert blocked == expected_blocked(job)
    assert Event.objects.filter(kind="unblocked").exists()

    command("owner", "scancel --me")
    loop.run_until_idle()
    index = loop.scheduler.dependency_tracker._context.index
    assert not any(vars(index).values())


@pytest.mark.parametrize("crash", [False, True])
def test_a_row_of_many_ranges_is_not_read_again_at_each_end(loop, monkeypatch, rows_read, crash):
    monkeypatch.setattr(rows, "KEEP_FROM_RANGES", 3)
    monkeypatch.setattr(user_work, "RANGES_PER_STEP", 1)
    array = loop.submit("-a 1-4")
    each = loop.submit(f"-H {KILL} -a 1-4 -d aftercorr:{array}")
    whole = loop.submit(f"-d afterany:{array}")
    loop.run_until_idle()
    first, second, third, fourth = loop.runs(array)
    second.end(exit_code=0)
    loop.run_until_idle()
    rows_read.clear()
    fourth.end(exit_code=1)
    loop.run_until_idle()
    first.end(exit_code=0)
    assert loop.states(whole) == ["held"]
    assert rows_read == []
    assert command("owner", f"squeue -h -j {each}_3 -o %E") == f"aftercorr:{array}(failed)\n"
    if crash:
        loop.stop_scheduler()
    third.end(exit_code=1)
    assert loop.states(whole) == ["running"]
    assert loop.job(each).cancelled_count == 2
    assert not loop.job(each).tasks.filter(blocked=True, ended_at=None).exists()


def test_a_circle_through_a_singleton_is_refused(loop):
    cli = Commands("owner", loop)
    first = cli.submit("sbatch -H -J chain --wrap true")
    second = cli.submit("sbatch -J chain -d singleton --wrap true")
    third = cli.submit(f"sbatch -d afterok:{second} --wrap true")
    for awaited in (second, third):
        done = cli.run(f"scontrol update job={first} Dependency=afterok:{awaited}")
        assert "for each other" in done.stderr

    cli(f"scontrol update job={second} Dependency=")
    cli(f"scontrol hold {third}")
    last = cli.submit("sbatch -H -J chain --wrap true")
    cli(f"scontrol update job={first} Dependency=afterok:{last}")
    assert "for each other" in cli.run(f"scontrol update job={last} Dependency=singleton").stderr


def test_a_new_name_that_closes_a_circle_through_a_singleton_is_refused(loop):
    cli = Commands("owner", loop)
    first = cli.submit("sbatch -H -J first --wrap true")
    cli.submit("sbatch -H -J chain --wrap true")
    single = cli.submit("sbatch -J chain -d singleton --wrap true")
    cli(f"scontrol update job={first} Dependency=afterok:{single}")
    for job, name in ((first, "chain"), (single, "first")):
        assert "for each other" in cli.run(f"scontrol update job={job} JobName={name}").stderr
    for job, name in ((first, "one"), (single, "another")):
        cli(f"scontrol update job={job} JobName={name}")
