"""QOS, limits on any resource and tiers of preemption, from the site file to the scheduler."""

import pytest
from django.contrib.auth.models import User

from portal.commands.slurm.records import REASON_NAMES
from scheduling.admin.delete_guards import reasons_not_to_delete
from scheduling.core.errors import RequestError
from scheduling.models import Charge, Project, Qos, Queue
from scheduling.simulation import history
from scheduling.sitefile import exporting
from scheduling.sitefile.schema import SiteFileError
from tests.support.history import Commands, command


@pytest.fixture
def loop(loop):
    """Two nodes of four cores."""
    loop.apply(nodes=[{"name": n, "local": True, "cpus": 4, "mem": "8GB"} for n in ("n01", "n02")])
    loop.run_until_idle()
    return loop


def reason(loop, job):
    loop.update_estimates()
    return REASON_NAMES[loop.job(job).wait_code]


def project_of_owner(loop):
    return loop.job(loop.submit("-H")).project.name


def test_a_job_gets_the_first_default_that_is_open_to_it(loop):
    def default():
        return loop.job(loop.submit("-H")).qos

    project = project_of_owner(loop)
    loop.apply(qos=[{"name": name} for name in "abc"])
    assert default() == ""
    loop.apply(site={"default_qos": "a"})
    assert default() == "a"
    loop.apply(projects=[{"name": project, "default_qos": "b"}])
    assert default() == "b"
    loop.apply(users=[{"name": "owner", "default_qos": "c"}])
    assert default() == "c"
    loop.apply(projects=[{"name": "far"}], qos=[{"name": "c", "projects": ["far"]}])
    assert default() == "b"
    with pytest.raises(RequestError, match=r"not open to owner .* yours are: a, b"):
        loop.submit("--qos=c")
    assert "default QOS" in " ".join(reasons_not_to_delete(Qos.objects.get(name="b")))
    assert reasons_not_to_delete(Project.objects.get(name="far"))
    exported = exporting.sections()
    loop.apply(**exported)
    assert exporting.sections() == exported
    assert exported["qos"][2]["projects"] == ["far"]


@pytest.mark.parametrize(
    ("prefix", "option"), [("#SBATCH", "-q HIGH"), ("#PBS", "-l qos=high"), ("#$", "-l qos=high")]
)
def test_each_dialect_asks_for_one_and_its_priority_counts(loop, prefix, option):
    loop.apply(qos=[{"name": "high", "priority": 100}], limits=[{"name": "one", "running_jobs": 1}])
    first, second = loop.submit("-c 1"), loop.submit(option, prefix=prefix)
    assert loop.states(first, second) == ["queued", "running"]
    assert loop.job(second).qos == "high"


def test_walltimes_and_queues(loop):
    loop.apply(
        queues=[{"name": "hour", "max_walltime": "01:00:00"}, {"name": "other"}],
        qos=[
            {"name": "short", "max_walltime": "00:10:00", "queues": ["hour"]},
            {"name": "plain", "max_walltime": "09:00:00"},
            {"name": "long", "max_walltime": "09:00:00", "overrides_queue_walltime": True},
        ],
    )
    assert loop.job(loop.submit("-p other,hour -q short")).spec.queues == ["hour"]
    assert loop.job(loop.submit("-p hour -q short")).walltime_seconds == 600
    assert loop.job(loop.submit("-p hour -q long -t 120")).walltime_seconds == 7200
    for options, words in {
        "-p hour -q short -t 11": "maximum of the QOS short",
        "-p other -q plain -t 0": "maximum of the QOS plain",
        "-p hour -q plain -t 120": "maximum of the queue hour",
        "-p other -q short": "not for the queue other",
        "-q none": "there is no QOS none",
    }.items():
        with pytest.raises(RequestError, match=words):
            loop.submit(options)


@pytest.mark.parametrize(
    ("limit", "options", "name"),
    [
        ({"running_jobs": 1, "per": "user"}, "", "QOSMaxJobsPerUserLimit"),
        ({"cores": 3}, "-c 2", "QOSGrpCpuLimit"),
        ({"mem": "300MB", "per": "project"}, "--mem=200M", "MaxMemoryPerAccount"),
        ({"nodes": 3}, "-N 2", "QOSGrpNodeLimit"),
        ({"resources": {"seat": 3}, "per": "user"}, "-L seat:2", "QOSMaxGRESPerUser"),
    ],
)
def test_its_limits_count_running_jobs_in_all_queues(loop, limit, options, name):
    loop.apply(
        resources=[{"name": "seat", "kind": "count", "total": 10}],
        queues=[{"name": "a"}, {"name": "b"}],
        qos=[{"name": "few"}],
    )
    first = loop.submit(f"-p a -q few {options}")
    loop.run_until_idle()
    loop.apply(limits=[{"name": "few", "qos": "few", **limit}])
    second, plain = loop.submit(f"-p b -q few {options}"), loop.submit(f"-p b {options}")
    assert loop.states(first, second, plain) == ["running", "queued", "running"]
    assert reason(loop, second) == name
    loop.end(first)
    assert loop.states(second) == ["running"]


@pytest.mark.parametrize(
    ("cap", "within", "over"),
    [
        ({"nodes": 1}, "-n 3", "-n 5"),
        ({"cores": 2}, "-c 2", "--exclusive"),
        ({"mem": "200MB"}, "--mem=200M", "--mem=0"),
        ({"resources": {"scratch": "1GB"}}, "--tmp=1G", "--tmp=2G"),
    ],
)
def test_a_limit_for_each_job(loop, cap, within, over):
    loop.apply(limits=[{"name": "each", "per": "job", **cap}])
    assert loop.states(loop.submit(within), loop.submit(within)) == ["running", "running"]
    with pytest.raises(RequestError, match=r"alone is over the limit of .* for each job"):
        loop.submit(over)


@pytest.mark.parametrize(
    "limit",
    [
        {"per": "job", "running_jobs": 1},
        {"resources": {"unknown": 1}},
        {"resources": {"gpu:a*": 1}},
        {"resources": {"scratch": -1}},
        {"qos": "unknown", "cores": 1},
    ],
)
def test_a_limit_that_could_not_act_is_refused(loop, limit):
    with pytest.raises(SiteFileError):
        loop.apply(limits=[{"name": "bad", **limit}])


def test_the_commands_show_and_change_it(loop):
    loop.apply(
        qos=[{"name": "a"}, {"name": "b"}], limits=[{"name": "b", "qos": "b", "queued_jobs": 1}]
    )
    running, held, other = (loop.submit(options) for options in ("-q a", "-H -q a", "-H"))
    loop.run_until_idle()
    owner = "owner"
    command(owner, f"scontrol update JobId={held} QOS=b")
    for job, words in {
        other: "limit of 1 queued job with the QOS b",
        running: "is running",
    }.items():
        assert words in Commands(owner).run(f"scontrol update JobId={job} QOS=b").stderr
    assert "Invalid qos specification" in Commands(owner).run("sbatch -q c --wrap true").stderr
    assert [loop.job(job).qos for job in (running, held, other)] == ["a", "b", ""]
    assert command(owner, "squeue -h -q b -o %i:%q").split() == [f"{held}:b"]
    assert command(owner, "sacct -nXP -q a -o JobID,QOS").split() == [f"{running}|a"]
    assert " QOS=a" in command(owner, f"scontrol show job {running}")
    assert "Resource_List.qos = a" in command(owner, f"qstat -f {running}")
    assert "'SLURM_JOB_QOS': 'a'" in str(loop.runs(running)[0].request)


def test_a_replay_gives_past_jobs_a_new_default(loop):
    job = loop.submit("-t 30")
    loop.run_until_idle()
    loop.advance(60)
    loop.end(job)
    loop.apply(qos=[{"name": "brief", "max_walltime": "00:10:00"}], site={"default_qos": "brief"})
    settings = history.present_settings()
    [result] = history.admit(history.read(30), settings)
    assert "maximum of the QOS brief" in result.refusal


def test_the_form_offers_those_that_the_user_may_use(loop, as_):
    assert '<select name="qos"' not in as_("owner").get("/jobs/new/").text
    loop.apply(qos=[{"name": "open"}, {"name": "closed", "users": ["lead"]}])
    page = as_("owner").get("/jobs/new/").text
    assert ('value="open"' in page, 'value="closed"' in page) == (True, False)


def test_the_charge_factor_is_that_of_the_start(loop):
    project = project_of_owner(loop)
    loop.apply(qos=[{"name": "half", "charge_factor": 0.5}, {"name": "free", "charge_factor": 0}])
    half = loop.submit("-q half -c 2 -t 60")
    loop.run_until_idle()
    loop.apply(qos=[{"name": "half", "charge_factor": 3}])
    loop.advance(100)
    loop.end(half)
    assert Charge.objects.get(job=half).core_seconds == 100
    loop.apply(projects=[{"name": project, "core_hours": 2}])
    jobs = [loop.submit(each) for each in ("-q half -t 60", "-q free -c 4 -t 600", "-t 60")]
    assert loop.states(*jobs) == ["queued", "running", "running"]


@pytest.mark.parametrize("factor", [0.1, 0.7, 1.3])
def test_lost_work_is_refunded_in_full_at_any_factor(loop, factor):
    loop.apply(qos=[{"name": "odd", "charge_factor": factor}])
    job = loop.submit("-q odd -t 60")
    loop.run_until_idle()
    loop.advance(163)
    User.objects.filter(username="lead").update(is_superuser=True)
    command("lead", f"scontrol requeuehold {job}")
    loop.run_until_idle()
    charged, refunded = Charge.objects.order_by("id").values_list("core_seconds", flat=True)
    assert (charged, refunded) == (round(163 * factor), -round(163 * factor))


def test_a_tier_preempts_lower_ones_and_gives_way_to_higher_ones(loop):
    loop.apply(
        queues=[
            {"name": "guest", "preemption": "requeue"},
            {"name": "owner", "urgent": True, "preemption": "suspend"},
        ],
        qos=[{"name": "now", "preemption_tier": 2}],
    )
    assert Queue.objects.get(name="owner").tier == 1
    size = "-c 4 --mem=100M -t 60"
    guests = [loop.submit(f"-p guest {size}") for _ in range(2)]
    loop.run_until_idle()
    loop.advance(600)
    owner = loop.submit(f"-p owner {size}")
    assert sorted(loop.states(*guests)) == ["queued", "running"]
    loop.advance(1)
    first = loop.submit(f"-p guest -q now {size}")
    assert loop.states(*guests, owner, first) == ["queued", "queued", "running", "running"]
    peer = loop.submit(f"-p owner {size}")
    assert loop.states(owner, peer) == ["running", "queued"]
    second = loop.submit(f"-p guest -q now {size}")
    assert loop.states(owner, first, second) == ["suspended", "running", "running"]
    loop.end(second)
    assert loop.states(owner, peer) == ["running", "queued"]
