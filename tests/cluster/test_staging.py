"""File staging, on a node that cannot see the user's files."""

import os
import re
import shutil
from pathlib import Path

from tests.support.waiting import until


def stage(user, inward="", outward="", host="login"):
    def option(key, pairs):
        items = [f"{near}@{host}:{user.directory}/{far}" for near, far in map(str.split, pairs)]
        return f"-W '{key}={','.join(items)}'" * bool(items)

    return f"qsub -q far {option('stagein', inward)} {option('stageout', outward)}"


def test_files_go_in_and_results_and_output_come_back(cluster, user):
    user.write("data/in put.txt", "one\n")
    user.write("data/deep/tool", "#!/bin/sh\necho ran\n")
    (user.directory / "large").write_bytes(content := os.urandom(5 << 20))
    script = f"""
        ls {user.directory} || echo unseen
        cat data/in*; data/deep/tool; mkdir -p made/sub; cp big made/sub/copy; ln -s sub made/link
        touch a.log b.log c.txt"""
    options = stage(user, ["data data", "big large"], ["made results", "*.log logs"])
    job_id = user.finish(options, script)
    assert user.read(f"STDIN.o{job_id}") == user(f"qcat {job_id}") == "unseen\none\nran\n"
    assert "No such file" in user.read(f"STDIN.e{job_id}")
    assert (user.directory / "results/link/copy").read_bytes() == content
    assert user("ls logs; stat -c %U results/sub/copy").split() == ["a.log", "b.log", user.account]
    assert not cluster.leftovers()


def test_a_node_without_shared_files_returns_any_jobs_output(cluster, user):
    cluster.apply('[[nodes]]\nname = "island"\nshared_files = false\n')
    try:
        job_id = user.submit("sbatch -p far -o new/%j --wrap 'echo so far; sleep 99'")
        user(f"until qcat {job_id} | grep 'so far'; do sleep .1; done; scancel {job_id}")
        cluster.site.wait(job_id)
        assert re.fullmatch(r"so far\n.* CANCELLED AT .*\n", user.read(f"new/{job_id}"))
    finally:
        cluster.apply('[[nodes]]\nname = "island"\nshared_files = true\n')


def test_a_failed_stage_in_starts_nothing(cluster, user):
    job = cluster.site.wait(user.submit(stage(user, ["in missing"]), "true"))
    assert job["reason"] == (
        f"Could not start on island: cannot copy login:{user.directory}/missing to in: No such file"
    )
    assert (job["started_at"], cluster.leftovers()) == (None, [])
    assert "no node or login host" in user.run(stage(user, ["a b"], host="store"), "true").stderr


def test_a_failed_stage_out_keeps_the_data_and_says_where(cluster, user):
    (user.directory / "closed").mkdir()
    options = stage(user, outward=["result closed/result", "other other"], host="localhost")
    job = cluster.site.wait(user.submit(options, "echo dear > result; echo also > other"))
    kept = re.search(
        r"denied\. Its files are kept in (\S+) and (\S+) on island for 30 days", job["reason"]
    )
    assert (job["state"], job["exit_status"], user.read("other")) == ("failed", 0, "also\n")
    assert (Path(kept[1]) / "result").read_text() == "dear\n"
    for directory in kept.groups():
        shutil.rmtree(directory)


def test_a_blocking_qsub_fails_with_its_stage_out(cluster, user):
    done = user.run(f"{stage(user, outward=['nope nope'])} -W block=true", "true")
    assert (done.returncode, "Staging out failed" in done.stderr) == (1, True)
    for directory in cluster.hosts["island"].scratch.iterdir():
        shutil.rmtree(directory)


def test_a_symlink_at_a_staging_or_output_path_gives_no_access(cluster, user, world):
    (secret := world.directory() / "secret").write_text("root's own")
    secret.chmod(0o600)
    user(f"ln -s {secret} link; ln -s {secret.parent} place")
    job = cluster.site.wait(user.submit(stage(user, ["in link"]), "cat in"))
    assert job["reason"].endswith("Permission denied")
    script = f"ln -s {secret} stolen; echo mine > own; echo output"
    options = stage(user, outward=["stolen loot", "own place/secret"])
    job = cluster.site.wait(user.submit(f"{options} -j oe -o link", script))
    assert job["reason"].count("Permission denied") == 3
    assert (secret.read_text(), (user.directory / "loot").exists()) == ("root's own", False)
    for directory in cluster.hosts["island"].scratch.iterdir():
        shutil.rmtree(directory)


def test_staging_out_waits_for_the_portal(cluster, user):
    script = "touch $TMPDIR/reached; until [ -e open ]; do sleep .05; done; echo late > result"
    job_id = user.submit(stage(user, outward=["result result"]), script)
    island = cluster.hosts["island"]
    [reached] = until(lambda: list(island.scratch.glob("*/reached")))
    cluster.site.down()
    (reached.parent / "open").touch()
    until(
        lambda: any(
            '"staging"' in path.read_text() for path in island.spool.glob("attempts/*[0-9]")
        )
    )
    assert (cluster.site.up().wait(job_id)["state"], user.read("result")) == ("completed", "late\n")
