"""The preview says what will happen, for every form of request under every kind of limit."""

import random
from collections import Counter
from contextlib import suppress

import pytest
from django.contrib.auth.models import User
from django.template.loader import render_to_string

from portal.composer.preview import preview
from scheduling.accounting import balances, days
from scheduling.config import cluster_config
from scheduling.core.errors import RequestError
from scheduling.core.units import GB
from scheduling.loop import job_errors
from scheduling.models import Allocation, Charge, Job, Site
from tests.support.history import command

HOUR = 3600


def foreseen(loop, options, prefix="#SBATCH", user="owner"):
    return preview(
        loop.parse(options, prefix), User.objects.get(username=user), cluster_config.current()
    )


def node(name, cpus, gigabytes, gpus=0):
    return {"name": name, "local": True, "cpus": cpus, "mem": f"{gigabytes}GB", "gpus": gpus}


@pytest.mark.parametrize(
    ("prefix", "options", "size"),
    [
        ("#SBATCH", "-t 60 --exclusive", (16, 32, 2)),
        ("#SBATCH", "-t 60 --exclusive -n 20", (32, 64, 4)),
        ("#SBATCH", "-t 60 --mem=0", (1, 32, 0)),
        ("#SBATCH", "-t 60 -n 4 --mem-per-cpu=1G --gres=gpu:1", (4, 4, 3)),
        ("#$", "-l h_rt=3600,memory=1 -pe mpi 2-8", (8, 8, 0)),
        ("#$", "-l h_rt=3600,memory=1 -pe mpi 2-", (48, 48, 0)),
        ("#PBS", "-l walltime=1:00:00,select=2:ncpus=1,place=scatter:excl", (32, 64, 4)),
    ],
)
def test_the_size_and_cost_are_the_most_that_it_can_be_granted(loop, prefix, options, size):
    Site.objects.update(billing="sum")
    cluster_config.announce_change()
    loop.apply(nodes=[node(f"n0{n}", 16, 32, 2) for n in (1, 2, 3)])
    found = foreseen(loop, options, prefix)
    assert (found.ncpus, found.mem_bytes / GB, found.ngpus) == size
    assert (found.core_hours, found.gpu_hours) == (size[0], size[2])


def test_the_likely_start_follows_the_dependencies(loop, as_):
    failed, completed, running = (loop.submit("-J same") for _ in range(3))
    loop.run_until_idle()
    loop.end(failed, exit_code=1)
    loop.end(completed)
    never = f"Its dependency can never be met: job {failed} did not succeed"
    for dependency, reason in {
        f"afterok:{failed}": never,
        f"afterok:{running}:{failed}": never,
        f"afterok:{failed}?afterok:{completed}": "",
        f"afternotok:{failed},after:{running}": "",
        f"afterok:{completed}:{running}": f"After job {running}",
        f"after:{running}+30": "Waiting until 2031-01-31 12:30:00 UTC",
        "singleton -J same": "Once its dependencies are met",
        "singleton -J other": "",
    }.items():
        found = foreseen(loop, f"-d {dependency}")
        assert (found.reason, found.never_starts) == (reason, reason == never)


def request(dice):
    """A prefix and its options."""
    tasks, minutes = dice.choice((1, 1, 2, 3, 6, 9)), dice.choice((10, 45, 60, 180, None))
    array, is_reserved = dice.random() < 0.25, dice.random() < 0.3
    prefix = dice.choice(("#SBATCH", "#SBATCH", "#$", "#PBS"))
    if prefix == "#SBATCH":
        ways = [
            ("--exclusive", "--exclusive", ""),
            ("--mem=0", "--mem=3G", "--mem-per-cpu=2G", "", ""),
            ("--gres=gpu:1", "--gpus=2", "--gpus-per-task=1", "", "", "", ""),
            ("-N 2", "-N 1-2", "-c 2", "--ntasks-per-node=2", "", "", ""),
        ]
        options = [f"-n {tasks}", f"-t {minutes or ''}" * bool(minutes), "-a 1-3" * array]
        options.append("--reservation r" * is_reserved)
    elif prefix == "#$":
        ranges = (f"{tasks}", f"1-{tasks}", f"{tasks}-", f"{tasks}-12")
        ways = [
            [f"-pe {name} {slots}" for name in ("mpi", "round", "smp", "pair") for slots in ranges],
            ("-l exclusive=true", "", ""),
            ("-l gpus=1", "-l memory=3", "", ""),
        ]
        options = [
            f"-l h_rt=0:{minutes}:0" * bool(minutes),
            "-t 1-3" * array,
            "-ar r" * is_reserved,
        ]
    else:
        chunks = (f"{tasks}:ncpus=1", f"{tasks}:ncpus=2:mem=3gb", f"1:ncpus=3+{tasks}:ncpus=1")
        ways = [
            [f"-l select={chunk}{gpus}" for chunk in chunks for gpus in ("", "", ":ngpus=1")],
            (
                "-l place=excl",
                "-l place=scatter:excl",
                "-l place=pack:excl",
                "-l place=scatter",
                "",
            ),
        ]
        options = [f"-l walltime={minutes}:00" * bool(minutes), "-J 1-3" * array]
    queue = dice.choice(("cpu", "cpu", "cpu", "now"))
    options.append(f"{'-p' if prefix == '#SBATCH' else '-q'} {queue}")
    return prefix, " ".join([*options, *map(dice.choice, ways)])


def random_site(loop, dice):
    sizes = [(4, 8, 0), (4, 8, 2), (8, 8, 0), (3, 16, 1), (6, 12, 0)]
    sizes = dice.choices(sizes[: dice.choice((1, 5, 5))], k=dice.randint(1, 4))
    rules = {"round": "round_robin", "smp": "single", "pair": 2}
    limits = [{"per": "user", "cores": 10}, {"gpus": 2}, {"per": "project", "running_jobs": 3}]
    caps = [{"member_cores": {"owner": 9}}, {"member_core_hours": {"owner": 150}}, {}]
    loop.apply(
        nodes=[node(f"n0{n}", *size) for n, size in enumerate(sizes, 1)],
        queues=[
            {"name": "cpu", "preemption": dice.choice(("", "cancel"))},
            {"name": "now", "urgent": True},
        ],
        parallel_environments=[{"name": name, "rule": rule} for name, rule in rules.items()],
        limits=[{"name": f"l{n}", **cap} for n, cap in enumerate(limits) if dice.random() < 0.4],
        projects=[
            {"name": "ocean", "core_hours": dice.choice((30, 200, 5000)), **dice.choice(caps)}
        ],
        site={"backfill_depth": dice.choice((0, 1, 5))},
    )
    Allocation.objects.update(gpu_hours=dice.choice((None, 0, 20)))
    loop.run_until_idle()
    terms = f"StartTime=now+{dice.choice((0, 30, 200))}minutes Duration=120 Accounts=ocean"
    terms += dice.choice((" CoreCnt=2", " CoreCnt=3", " NodeCnt=1"))
    with suppress(AssertionError):  # It may be over a limit.
        command(
            dice.choice(("lead", "boss")), f"scontrol create reservation ReservationName=r {terms}"
        )


@pytest.mark.parametrize(
    "seed", [0, 123, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]
)
def test_nothing_raises_and_no_job_costs_more_than_its_preview_said(loop, caplog, seed):
    dice, quotes = random.Random(seed), {}
    random_site(loop, dice)
    loop.links.overrun_seconds = dice.choice((0, 10))
    while len(quotes) < 20:
        (prefix, options), user = request(dice), dice.choice(("owner", "lead"))
        try:
            quote = foreseen(loop, options, prefix, user)
        except RequestError:
            with pytest.raises(RequestError):
                loop.submit(options, user, prefix)
            continue
        quotes[loop.submit(options, user, prefix)] = quote, options
        loop.update_estimates()
        loop.advance(dice.choice((0, 300, 1800)))
        for job in Job.objects.filter(state="running", walltime_seconds=None):
            loop.end(job.id)
    loop.advance(24 * HOUR, 6 * HOUR)
    assert "Traceback" not in caplog.text and not job_errors.jobs_set_aside()
    cores, gpus = Counter(), Counter()
    for job, *seconds in Charge.objects.values_list("job", "core_seconds", "gpu_seconds"):
        cores[job], gpus[job] = cores[job] + seconds[0], gpus[job] + seconds[1]
    assert sum(bool(cores[job]) for job in quotes) >= 2
    for job, (quote, options) in quotes.items():
        for attempt in loop.job(job).attempts.all():
            assert attempt.ncpus <= quote.ncpus and attempt.ngpus <= quote.ngpus, options
            assert attempt.mem_bytes <= quote.mem_bytes, options
        if quote.core_hours is not None:
            assert cores[job] <= round(quote.core_hours * HOUR), options
            assert gpus[job] <= round(quote.gpu_hours * HOUR), options
    assert min(balances.by_project(days.today())["ocean"]) >= 0


def test_a_job_that_needs_more_than_is_left_is_told_what_it_waits_for(loop):
    def shown(options):
        return render_to_string("jobs/preview.html", {"preview": foreseen(loop, options)})

    loop.apply(nodes=[node("n01", 32, 64)], projects=[{"name": "ocean", "core_hours": 100}])
    loop.run_until_idle()
    for options in ("-c 16 -t 10:00:00", "-c 16 -t 10:00:00 --begin now+1hour"):
        assert "Not until ocean has more hours" in shown(options)
    text = shown("-c 8")
    assert "Not until it has a walltime, or ocean has more hours" in text
    assert "A day is set aside for a job with no walltime" in text
    assert "It would start now with a walltime of 12:30:00" in text
    assert loop.states(loop.submit("-c 8 -t 12:30:00")) == ["running"]
    assert "Not until" not in shown("-c 1 -t 60")  # The running job may leave some hours unused.
    waiting = loop.submit("-c 8")
    loop.update_estimates()
    assert loop.job(waiting).wait_reason.endswith("A day is set aside for a job with no walltime")
