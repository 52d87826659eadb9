"""The resource limits and the Unix group that a job gets from whoever submits it."""

import grp
import pwd
import resource

import pytest

from nodes.agent.launch import rlimits
from tests.support.site import Shell

STACK_KB = 23456
SHOW = "echo $(ulimit -Ss) $(ulimit -Sn) $(ulimit -St) $(ulimit -Sv) $(ulimit -Su)"
LOGIN = f"ulimit -Ss {STACK_KB}; ulimit -n 300; ulimit -t 900; ulimit -v 9000000; ulimit -u 9000"


def limits_of(sh, command, before=LOGIN):
    sh.finish(f"{before}; {command} -o out", f"#!/bin/bash\n{SHOW}\n")
    seen = sh.read("out").splitlines()[-1].split()
    return dict(zip(("STACK", "NOFILE", "CPU", "AS", "NPROC"), seen, strict=True))


@pytest.mark.both_setups
def test_a_job_gets_the_submitters_limits_but_not_those_that_guard_a_login_host(sh):
    of_node = limits_of(sh, "sbatch --propagate=NONE")
    assert not {str(STACK_KB), "300", "900", "9000000", "9000"} & {*of_node.values()}
    assert limits_of(sh, "sbatch") == of_node | {"STACK": str(STACK_KB), "NOFILE": "300"}
    assert limits_of(sh, "sbatch --propagate=cpu,AS") == of_node | {"CPU": "900", "AS": "9000000"}
    everything = limits_of(sh, "sbatch --propagate")
    assert [*everything.values()] == [str(STACK_KB), "300", "900", "9000000", "9000"]
    assert sh(f"{LOGIN}; srun bash -c 'ulimit -Ss'") == f"{STACK_KB}\n"
    assert "expected ALL, NONE, or some of AS," in sh.run("sbatch --propagate=HEAP x").stderr


@pytest.mark.parametrize("command", ["qsub -j oe", "qsub -cwd -j y"])
def test_the_submitters_limits_only_raise_those_of_a_pbs_or_grid_engine_job(sh, command):
    seen = limits_of(sh, command, "ulimit -Ss unlimited; ulimit -n 300")
    assert (seen["STACK"], int(seen["NOFILE"]) > 300) == ("unlimited", True)


def test_a_submitter_passes_no_limit_of_the_request(sh):
    sh.finish("ulimit -s unlimited; qsub -cwd -o out -l h_stack=16M", "ulimit -Ss; ulimit -Hs")
    assert sh.read("out").split() == ["16384", "16384"]


def test_a_job_from_the_api_gets_the_limits_of_its_owners_profile(guest):
    (profile := guest.home / ".bash_profile").write_text(f"ulimit -Ss {STACK_KB}; ulimit -t 900\n")
    try:
        script = f"#PBS -o {guest.directory}/out\nulimit -Ss; ulimit -t"
        job = guest.site.api("POST", "jobs/", user=guest.account, json={"script": script}).json()
        assert guest.site.wait(job["id"])["state"] == "completed"
    finally:
        profile.unlink()
    assert guest.read("out").split() == [str(STACK_KB), "unlimited"]


@pytest.mark.both_setups
def test_locked_memory_is_all_that_the_node_allows(sh):
    sh.finish("ulimit -l 64; sbatch -o out", "#!/bin/bash\nulimit -Sl; ulimit -Hl")
    soft, hard = sh.read("out").split()
    assert soft == hard != "64"


def test_limits_are_read_as_the_kernel_lists_them():
    with open("/proc/self/limits") as file:
        found = rlimits.parse(file.read())
    for name in rlimits.NAMES:
        pair = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
        assert found[name] == tuple(None if n == resource.RLIM_INFINITY else n for n in pair)
    row = "Max open files            {} 5\n".format
    assert rlimits.parse(row("-1") + row("x") + row("9" * 5000) + "Max open files") == {}


@pytest.fixture
def group(world):
    """The name of the guest's second group."""
    return world.guest().group


def group_of(shell, command):
    """That of the job's processes, which its output file must have too."""
    job_id = shell.finish(f"{command} -o out", "#!/bin/sh\nid -gn\n")
    (out := shell.directory / "out").rename(kept := shell.directory / f"out.{job_id}")
    name = kept.read_text().splitlines()[-1]
    assert grp.getgrgid(kept.stat().st_gid).gr_name == name and not out.exists()
    assert f"GroupId={name}(" in shell(f"scontrol show job {job_id}")
    return name


def in_group(shell, name):
    other = Shell(shell.site, shell.directory, shell.account)
    other.identity["group"] = grp.getgrnam(name).gr_gid
    return other


@pytest.mark.both_setups
def test_a_job_has_the_group_that_it_was_submitted_in(guest, group):
    assert group_of(guest, "sbatch") == guest.account
    for command in ("sbatch", "qsub -j oe", "qsub -cwd -j y", "qsub -j oe -W group_list=local"):
        assert group_of(in_group(guest, group), command) == group
    assert guest(f"sg {group} -c 'srun id -gn; qrsh id -gn'").split() == [group] * 2


def test_a_job_has_the_group_that_it_names(guest, group):
    gid = grp.getgrnam(group).gr_gid
    for command in (f"sbatch --gid={group}", f"sbatch --gid={gid}", f"qsub -W group_list={group}"):
        assert group_of(guest, command) == group
    assert guest(f"salloc -Q --gid={group} srun id -gn") == f"{group}\n"
    for option in ("", f"--gid={group}"):
        guest(f"sbatch -H {option} --wrap true")
    assert guest("squeue -h -S i -o %g").split() == [guest.account, group]


def test_group_list_chooses_the_project_only_if_there_is_one_of_that_name(guest, group):
    def project(options, script="true"):
        return guest.site.job(guest.submit(f"qsub -h {options}", script))["project"]

    assert project(f"-W group_list={group}") == "general"
    assert project(f"-W group_list={group}", "#PBS -P local\ntrue") == "local"
    job_id = guest.submit("qsub -h -W group_list=local", "true")
    guest(f"qalter -W group_list={group} {job_id}")
    assert guest.site.job(job_id)["project"] == "local"
    for options in ("-W group_list=secret", "-W group_list=root", f"-P {group}"):
        assert "you are in no project called" in guest.run(f"qsub {options}", "true").stderr


@pytest.mark.both_setups
def test_a_job_never_has_a_group_that_is_not_its_owners(guest):
    assert "is in no Unix group called root" in guest.run("sbatch --gid=root --wrap id").stderr
    job_id = in_group(guest, "root").finish("sbatch -o out --wrap 'id -G'")
    warning, gids = guest.read("out").splitlines()
    assert "does not have the group 0 that you submitted it in" in warning, job_id
    assert gids.split()[0] == str(pwd.getpwnam(guest.account).pw_gid) and "0" not in gids.split()
