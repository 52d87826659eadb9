"""A step of test_systemd_guest.py: ssh under pam_systemd, cgroup v2 and the default spool."""


def a_session_leaves_its_scope_for_the_job(guest):
    guest.site.apply("[site]\nssh_needs_job = true\nprivate_tmp = true")
    guest.until(lambda: guest.vm("ls /var/spool/fairway/*/pam; true"), "the rules")
    guest.vm("mkdir -p /etc/security && touch /etc/security/namespace.conf")
    guest.vm("sh /var/spool/fairway/*/pam install")
    guest.sh.directory.chmod(0o777)
    script = "#!/bin/sh\n#SBATCH -o ssh.out\necho own > /tmp/note; echo $$ .; exec sleep 9999\n"
    request = {"script": script, "workdir": str(guest.sh.directory)}
    job_id = guest.site.api("POST", "jobs/", user="ada", json=request).json()["id"]
    out = guest.sh.directory / "ssh.out"
    guest.until(lambda: out.exists() and "." in out.read_text(), "the job to start")
    in_job = guest.vm(f"cat /proc/{out.read_text().split()[0]}/cgroup")
    with guest.vm.log_in("ada") as client:
        shown = guest.vm("cat /tmp/note /proc/self/cgroup; echo $FAIRWAY_JOB_ID", client)
        assert shown == f"own\n{in_job}{job_id}\n"
        assert guest.vm("ls /tmp/note; true") == ""
        guest.sh(f"scancel {job_id}")
        guest.until(lambda: not client.is_active(), "the session to end")
    guest.result(job_id)
    guest.site.apply("[site]\nssh_needs_job = false\nprivate_tmp = false")
