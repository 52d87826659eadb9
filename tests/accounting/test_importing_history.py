"""Past accounting from other systems. The samples are made up, in each system's format."""

import gzip
import random
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from django.contrib.auth.models import User
from django.db.models import Sum
from django.utils import timezone

from scheduling.accounting import fair_share
from scheduling.config import cluster_config
from scheduling.importing import history, importer
from scheduling.importing.sources import Source
from scheduling.models import Attempt, Charge, ImportedRecord, Job, Queue, Task, Usage
from tests.support.history import command, submitted

T = 1700000000
HEAD = "JobID|JobName|User|Account|Partition|Submit|Start|End|ElapsedRaw|State|ExitCode|AllocTRES"
HEAD += "|NodeList|MaxRSS"


@pytest.fixture
def load(as_, tmp_path):
    def load(kind, lines, name="file", **options):
        data = "".join(f"{line}\n" for line in lines).encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return importer.run(kind, [Source(tmp_path / name, name)], **{"apply": True, **options})

    return load


def charged():
    entries = Charge.objects.aggregate(c=Sum("core_seconds"), g=Sum("gpu_seconds"))
    assert Usage.objects.aggregate(c=Sum("core_seconds"), g=Sum("gpu_seconds")) == entries
    assert Job.objects.aggregate(c=Sum("core_seconds"))["c"] == entries["c"]
    return entries["c"], entries["g"]


def job(original):
    return next(job for job in Job.objects.all() if job.spec.imported.endswith(f" {original}"))


def sge(number, start, wall, *, task=0, slots=1, failed=0, status=0, part="NONE", **more):
    scale, user = more.get("scale", 1), more.get("user", "owner")
    times = (T * scale, (T + start) * scale, (T + start + wall) * scale) if wall else (T, 0, 0)
    return ":".join(
        map(str, [
            "all.q", "old1", "staff", user, "sim", number, "sge", 0, *times, failed, status, wall,
            1.5, 0.25, 2048.0, *[0] * 14, "ocean", "defaultdepartment",
            "mpi" if slots > 1 else "NONE", slots, task, 1.75, 0.5, 0.125, "-l h_rt=0:10:0", 0.0,
            part, 4096.0, 0, 0,
        ])
    )  # fmt: skip


GRID = [
    "# Version: 8.1.9",
    sge(1, 10, 100),
    sge(2, 10, 20, task=1),
    sge(2, 10, 30, task=3, status=2),
    sge(3, 12, 40, slots=4, part="1.old1"),
    sge(3, 12, 41, slots=4, part="1.old2"),
    sge(3, 10, 50, slots=4),
    sge(4, 10, 7, failed=25, status=99),
    sge(4, 60, 9, scale=1000),
    sge(5, 0, 0, failed=28),
    sge(6, 10, 601, failed=37, status=137, user="gone"),
]


def test_grid_engine_history_gives_qacct_its_sums_and_charges_slots_once(load):
    assert load("sge", GRID, "accounting.gz").bad == []

    assert charged() == (100 + 20 + 30 + 4 * 50 + 7 + 9 + 601, 0)
    sums = command("boss", "qacct").split()[-7:]
    assert sums == ["898", "15.000", "2.500", "17.500", "5.000", "1.250", "0.000"]
    states = [job(n).state for n in range(1, 7)]
    assert states == ["completed", "failed", "completed", "completed", "failed", "failed"]
    assert (job(2).spec.indices.last, job(2).failed_count, job(2).task_count) == (3, 1, 2)
    assert job(3).idle_core_seconds == int(200 - 3 * 1.75)
    assert (job(4).tasks.get().runs, job(6).tasks.get().cause) == (2, "walltime")
    assert sorted(Charge.objects.filter(job=job(4)).values_list("wait_seconds"), key=str) == [
        (10,),
        (None,),
    ]
    assert "Grid Engine job 3" in command("boss", f"qacct -j {job(3).id}")


@pytest.mark.parametrize("seed", range(3))
def test_overlapping_files_in_any_order_give_the_same(load, monkeypatch, seed):
    monkeypatch.setattr(history, "BATCH_SIZE", 2)
    lines = random.Random(seed).sample(GRID, len(GRID))
    load("sge", lines[:7] + lines[:2])
    load("sge", lines[3:])

    assert not load("sge", GRID).has_news
    assert (charged(), Job.objects.count(), Attempt.objects.count()) == ((967, 0), 6, 8)
    assert command("boss", "qacct").split()[-7] == "898"
    assert (job(4).state, job(4).completed_count, job(4).failed_count) == ("completed", 1, 0)
    assert job(3).idle_core_seconds == 194


def test_a_preview_changes_nothing_and_tells_what_would_happen(load):
    lines = [sge(1, 0, 3600, slots=6000, user="gone"), "all.q:cut", sge(2, 0, 5).replace("sge", "")]
    preview = load("sge", [*lines, lines[0]], apply=False)

    assert not (Job.objects.exists() or ImportedRecord.objects.exists())
    assert not User.objects.filter(username="gone").exists()
    assert preview.bad == [
        "file, line 2: it is not a whole record of Grid Engine's accounting file"
    ]
    assert preview.sections["Current allocations"] == [
        "ocean: core-hours left go from 5,000.00 to -1,000.00, so its jobs will wait for more"
    ]
    done = load("sge", [*lines, lines[0]])
    assert (done.totals, done.sections) == (preview.totals, preview.sections)
    user, queue = User.objects.get(username="gone"), Queue.objects.get(name="all.q")
    assert not (user.is_active or user.has_usable_password() or hasattr(user, "profile"))
    assert not (queue.enabled or queue.started or user.memberships.exists())


def test_numbers_never_collide_and_recent_use_counts_in_fair_share(load):
    now = timezone.now()
    before = submitted("owner", "", now)
    load("sge", [sge(before, 10, 5), sge(before, int(now.timestamp()) - T - 4000, 3600)])
    assert submitted("owner", "", now) == before + Job.objects.count() - 1

    usage = fair_share.load(cluster_config.current(), (), (), now).usage
    assert usage["owner", "ocean"] == pytest.approx(3600, rel=0.01)


def test_an_id_that_comes_round_again_is_another_job(load):
    load("sge", [sge(1, 0, 5), sge(1, 0, 5).replace(str(T)[:3], "171")])
    assert Job.objects.count() == 2


def test_an_imported_job_is_shown_and_never_run(load, as_):
    load("sge", GRID)
    client, number = as_("owner"), job(2).id
    for address in (f"{job(3).id}/", f"{number}/", f"{number}/?task=3", f"{job(5).id}/"):
        assert "Grid Engine job" in client.get(f"/jobs/{address}").text
    for verb in ("requeue", "rerun-failed", "resubmit"):
        assert "was imported" in client.post(f"/jobs/{number}/{verb}/", follow=True).text
    assert not Task.objects.filter(ended_at=None).exists()
    assert client.get("/projects/ocean/usage.csv").getvalue().count(b",sim,") == 4


def slurm(id_, start, end, seconds, state="COMPLETED", tres="cpu=2", name="sim"):
    start, end = (t if t[0].isalpha() else f"2024-10-27T{t}:00" for t in (start, end))
    nodes = "n[1-2]" if tres else "None assigned"
    times = f"2024-10-27T00:00:00|{start}|{end}|{seconds}"
    return f"{id_}|{name}|owner|Ocean|cpu|{times}|{state}|0:0|{tres}|{nodes}|"


SLURM = [
    HEAD,
    slurm(7, "01:00", "01:10", 600, name="a|b|c", tres="cpu=4,gres/gpu:a=2,gres/gpu=2,mem=1G"),
    slurm("7.batch", "01:00", "01:10", 600) + "2048K",
    slurm(8, "01:00", "01:01", 60, "REQUEUED"),
    slurm(8, "02:50", "02:10", 1200),
    slurm("9_[2-6%2]", "None", "01:30", 0, "CANCELLED by 1000", tres=""),
    slurm("9_1", "02:30", "04:00", 5400, "TIMEOUT", tres="cpu=1,gres/gpumem=8G"),
    slurm("9_2", "01:00", "01:01", 60, "NODE_FAIL", tres="cpu=1"),
    slurm(10, "01:00", "Unknown", 99, "RUNNING"),
]


def test_slurm_history(load):
    assert load("sacct", SLURM, time_zone="Europe/Zagreb").bad == []

    assert charged() == (2400 + 120 + 2400 + 5400 + 60, 1200)
    assert (job(7).name, job(7).attempts.get().peak_mem_bytes) == ("a|b|c", 2 << 20)
    midnight = datetime(2024, 10, 27, tzinfo=UTC)  # The clocks went back an hour later.
    assert job(8).ended_at == midnight + timedelta(minutes=70)
    late = job(9).attempts.get(task__first_index=1)
    assert late.started_at == midnight + timedelta(minutes=90)
    assert (job(9).task_count, job(9).cancelled_count, job(9).failed_count) == (6, 4, 2)
    listed = command("boss", "sacct -a -X -D -n -P -S 2024-01-01 -o CPUTimeRAW")
    assert sum(map(int, listed.split())) == 10380

    load("sacct", SLURM, time_zone="America/Chicago")
    assert charged()[0] == 10380
    load("sacct", [*SLURM, slurm(10, "01:00", "01:02", 120)], time_zone="Europe/Zagreb")
    assert charged()[0] == 10380 + 240


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        (SLURM[1:], "line 1: it has no headings"),
        (["JobID|User|Start|End|State"], "lack AllocCPUS"),
        ([HEAD, SLURM[3].replace("10-27T01:00", "03-31T02:30")], "clocks in Europe/Zagreb skip"),
        ([HEAD, SLURM[3].replace("2024-10-27T01:00", "10/27/24 01:00")], "line 2: Start is"),
        ([HEAD, SLURM[3].replace("2024-10-27T01:01", "2999-10-27T01:01")], "in the future"),
        ([HEAD, SLURM[4].replace("02:10", "02:55").replace("|1200|", "||")], "length is unclear"),
        ([HEAD, SLURM[5].replace("2-6%2", "2,4,...")], "SLURM_BITSTR_LEN"),
        ([HEAD, "", SLURM[3][:30]], "line 3: it has 6 fields"),
        (
            ["Comment|User|JobName|JobID|Start|End|State|NCPUS", f"a|b|c|d|1|{T}|{T}|FAILED|1"],
            "a |",
        ),
    ],
)
def test_what_is_unclear_in_sacct_is_named(load, lines, why):
    [bad] = load("sacct", lines, time_zone="Europe/Zagreb").bad
    assert why in bad
    assert not Job.objects.exists()


def pbs(kind, id_, start, seconds, rest):
    times = f"ctime={T} start={T + start} end={T + start + seconds}"
    return f"11/14/2023 23:13:20;{kind};{id_};user=owner jobname=a;b queue=workq {times} {rest}"


def test_pbs_and_torque_history(load):
    where = "exec_host=a/0*4+b/0*4 exec_vnode=(a:ncpus=4:ngpus=1)+(b[0]:ncpus=2+b[1]:ncpus=2)"
    used = "Exit_status=0 resources_used.walltime="
    torque = 'owner=owner@h account="old lab" exec_host=a/0-2,5+b/1 Resource_List.nodes=2:gpus=1'
    lines = [
        "11/14/2023 23:13:20;Q;1.srv;queue=workq",
        *[pbs("R", "1.srv", 0, 10, f"{where} Exit_status=-11")] * 2,
        pbs("E", "1.srv", 20, 100, f"project=_pbs_project_default {where} {used}00:01:30"),
        pbs("E", "2[1].srv", 0, 5, "Resource_List.ncpus=2 Exit_status=-29"),
        pbs("E", "2[2].srv", 0, 5, "Resource_List.ncpus=2 Exit_status=271"),
        pbs("E", "2[].srv", 0, 5, "Resource_List.ncpus=2 Exit_status=1"),
        "11/14/2023 23:13:20;R;3.srv;",
        pbs("E", "3.srv", 0, 60, f"{torque} {used}60"),
    ]
    assert load("pbs", lines).bad == []

    assert charged() == (8 * 10 + 8 * 90 + 20 + 5 * 60, 100 + 120)
    assert [job(n).project.name for n in (1, 3)] == ["ocean", "old_lab"]
    assert sorted(job(2).tasks.values_list("cause", flat=True)) == ["cancelled", "walltime"]
    assert (job(1).name, job(1).state, job(1).node_count) == ("a;b", "completed", 2)


def by_sacct(**cells):
    cells = {"JobID": 1, "User": "owner", "Start": T, "End": T + 1, "State": "COMPLETED"} | cells
    return "sacct", ["|".join(cells), "|".join(map(str, cells.values()))]


def by_pbs(facts):
    return "pbs", [
        pbs("E", "1.srv", 0, 1, f"Exit_status=0 {facts}".replace("R.", "Resource_List."))
    ]


def by_sge(request):
    return "sge", [sge(1, 1, 1).replace("h_rt=0:10:0", request)]


@pytest.mark.parametrize(
    ("record", "cores", "gpus", "noted"),
    [
        (by_sacct(AllocCPUS=36, ReqTRES="cpu=1,gres/gpu=2"), 36, 2, ""),
        (by_sacct(NCPUS=36, AllocTRES="", ReqTRES="cpu=1"), 36, 0, ""),
        (by_sacct(AllocTRES="cpu=8,gres/gpu=4", ReqTRES="cpu=1,gres/gpu=1"), 8, 4, ""),
        (by_sacct(AllocTRES="cpu=8,gres/gpu:a100=1,gres/gpu:v100=2,gres/gpumem=9"), 8, 3, ""),
        (by_sacct(AllocCPUS=2, AllocGRES="gpu:a100:4", ReqTRES="gres/gpu=1"), 2, 4, ""),
        (by_sacct(AllocTRES="cpu=2", AllocGRES="7696487:2"), 2, 2, ""),
        (by_sacct(AllocCPUS=2, ReqGRES="gpu:2", NodeList="n[1-3]"), 2, 6, ""),
        (by_sacct(AllocTRES="cpu=2", ReqTRES="gres/gpu=1"), 2, 0, "gres/gpu"),
        (by_sacct(AllocTRES="cpu=2,gres/shard=4"), 2, 0, "gres/shard"),
        (by_pbs("R.gpu=2"), 1, 2, ""),
        (by_pbs("R.GPUs=2 R.gpu_mem=16000 R.gpu_type=a100"), 1, 2, ""),
        (by_pbs("R.select=2:ncpus=4:ngpus=2+ngpus=1 R.ncpus=9"), 9, 5, ""),
        (by_pbs("R.nodect=2:ppn=32:gpu=2"), 1, 4, ""),
        (by_pbs("R.nodes=12a:gpus=2:shared+2:gpus=1"), 1, 4, ""),
        (by_pbs("R.gres=gpu:3"), 1, 3, ""),
        (by_pbs("R.nodes=1:gpus=1 exec_gpus=a-gpu/0-2+b-gpu/0"), 1, 4, ""),
        (by_pbs("R.ngpus=1 exec_vnode=(a:ncpus=2:gpu=2)+(b:ncpus=2:gpu=2)"), 4, 4, ""),
        (by_pbs("R.ncpus=8 exec_host=a/0*4"), 4, 0, ""),
        (by_pbs("R.ncpus=8 exec_host=a/0 R.ngpus=0"), 8, 0, ""),
        (by_pbs("R.nodes=2:ppn=1:gpu"), 1, 0, "gpu"),
        (by_pbs("R.a100=2"), 1, 0, "a100"),
        (by_sge("GPU=2,gpu_arch=volta"), 1, 2, ""),
        (by_sge("gpu=true"), 1, 1, ""),
        (by_sge("gpu_card=2.000000"), 1, 2, ""),
        (by_sge("gpu=0.5"), 1, 0, "gpu"),
        (by_sge("gpu-a100=2"), 1, 0, "gpu-a100"),
    ],
)
def test_what_was_held_is_charged_and_no_gpu_is_lost_in_silence(load, record, cores, gpus, noted):
    report = load(*record)
    assert (report.bad, charged()) == ([], (cores, gpus))
    note = f"Runs with {noted}, which is not counted as GPUs: 1"
    assert report.sections.get("Check", []) == [note] * bool(noted)


def test_a_request_stands_for_the_cores_only_with_a_note(load):
    [note] = load(*by_sacct(AllocCPUS="", ReqTRES="cpu=3")).sections["Check"]
    assert "charged for their request: 1" in note and charged() == (3, 0)


def test_the_memory_that_was_held_outranks_the_request(load):
    load(*by_pbs("R.mem=1gb exec_vnode=(a:ncpus=1:mem=2097152kb)+(b:ncpus=1:mem=1gb)"))
    load(*by_sacct(JobID=2, AllocTRES="cpu=1,mem=4G", ReqTRES="mem=1G"))
    assert [job(n).mem_bytes >> 30 for n in (1, 2)] == [3, 4]


def test_a_file_that_is_cut_short_or_missing_is_named(as_, tmp_path):
    record = pbs("E", "1.srv", 0, 60, "Exit_status=0 resources_used.walltime=00:01")
    (tmp_path / "log").write_text(record)
    (tmp_path / "log.gz").write_bytes(gzip.compress(record.encode())[:-9])
    sources = [Source(tmp_path / name, name) for name in ("log", "log.gz", "none")]
    cut, packed, missing = importer.run("pbs", sources, apply=True).bad
    assert ("cut short" in cut, "gzip" in packed, "No such file" in missing) == (True,) * 3


@pytest.mark.needs("postgresql")
def test_history_goes_into_postgresql_too(new_site):
    site = new_site("postgresql")
    (path := site.directory / "accounting").write_text(f"{sge(1, 10, 100, slots=4)}\n")
    site.fairway("site", "apply", site.site_file(""))
    for _ in range(2):
        site.fairway("import", "sge", path, "--apply")
    with psycopg.connect(site.database_url) as database:
        assert database.execute("SELECT core_seconds FROM scheduling_job").fetchall() == [(400,)]
