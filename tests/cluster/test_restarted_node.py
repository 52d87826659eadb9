"""A node that comes back with another boot id has lost its jobs, whatever the grace time."""

from tests.support.waiting import until


def test_a_restart_reruns_the_jobs_that_allow_it_and_fails_the_others(cluster, user):
    site, host = cluster.site, cluster.hosts["n3"]
    script = f"echo $FAIRWAY_JOB_ID >> runs; : > $TMPDIR/left\n{user.barrier}"
    again = user.begin("qsub -d . -l select=1:host=n3 -r y", script)
    once = user.begin("qsub -d . -l select=1:host=n3 -r n -m a", script)
    host.crash()
    host.sshd.start()
    cause = "Lost on the node n3: the node was restarted"
    assert [site.wait(once)[name] for name in ("state", "reason")] == ["failed", cause]
    user.wait_for("runs", f"{again}\n{once}\n{again}\n")
    user.open_barrier()
    assert site.wait(again)["state"] == "completed"
    assert cause in user(f"tracejob {again}")

    def mails():
        texts = (path.read_text() for path in site.home.glob("mail/*.eml"))
        return [text for text in texts if f"Job Id: {once}.hub" in text]

    [mail] = until(mails)
    assert f"Aborted by the batch system\n{cause}" in mail
    assert (user.read("runs").split().count(str(once)), cluster.leftovers()) == (1, [])
