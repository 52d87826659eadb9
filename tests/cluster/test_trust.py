"""For whom a host may speak. Root on a node can become any user, as these tests do."""

import json

from tests.support.servers import ME
from tests.support.site import Shell


def test_a_submit_host_speaks_for_ordinary_users_only(cluster, shell_on, user):
    job_id = shell_on("login").finish("sbatch -o out --wrap 'id -un'")
    assert (user.read("out").strip(), cluster.site.job(job_id)["user"]) == (user.account,) * 2
    assert "speaks for no system account" in shell_on("login", ME).run("squeue").stderr
    assert "login" not in user("sinfo -N")


def test_another_node_speaks_only_for_the_owners_of_its_jobs(cluster, shell_on, user):
    refusal = f"{user.account} has no job on n2, and it is no submit host"
    job_id = user.begin("sbatch -w n1", f"#!/bin/sh\n{user.barrier}")
    for command in (f"scancel {job_id}", "sbatch --wrap true", f"qcat {job_id}", "squeue"):
        done = shell_on("n2").run(command)
        assert (refusal in done.stderr, done.stdout, done.returncode > 0) == (True, "", True)
    assert cluster.site.job(job_id)["state"] == "running"
    shell_on("n1")(f"scancel {job_id}")
    cluster.site.wait(job_id)
    assert "has no job on n1" in shell_on("n1").run("squeue").stderr


def test_no_node_gives_an_admin_the_rights_of_one(cluster, user, world):
    theirs, admin = user.submit("sbatch -H --wrap true"), Shell(cluster.site, world.directory())
    script = (
        f"#!/bin/sh\nsqueue -h -o %i; scancel {theirs}; scontrol update NodeName=n1 State=DRAIN"
    )
    cluster.site.wait(own := admin.submit("sbatch -o out", script))
    assert {str(theirs), str(own)} <= set(admin.read("out").split())
    assert (cluster.site.job(theirs)["state"], "drain" in admin("sinfo")) == ("held", False)


def test_a_session_reaches_only_the_callers_own_job_on_its_own_nodes(
    cluster, shell_on, user, world
):
    admin = Shell(cluster.site, world.directory())
    admin.begin("sbatch -w n1", f"#!/bin/sh\necho $FAIRWAY_JOB_ATTEMPT > id\n{admin.barrier}")
    user.begin("sbatch -w n1", f"#!/bin/sh\necho $FAIRWAY_JOB_ATTEMPT > id\n{user.barrier}")
    user.write(
        "knock",
        """
        #!/usr/bin/python3
        import os, socket, sys
        os.chdir(sys.argv[1]); line = socket.socket(socket.AF_UNIX); line.connect("commands")
        line.sendall(b"SESSION %s\\n\\0" % sys.argv[2].encode()); print(bool(line.recv(1)))
        """,
    )

    def answers(host, attempt, node):
        wanted = json.dumps({"attempt": int(attempt), "node": node, "session": "x"})
        return shell_on(host)(
            f"squeue >& /dev/null; ./knock {cluster.hosts[host].spool} '{wanted}'"
        )

    assert answers("n1", user.read("id"), "n1") == "True\n"
    assert answers("n1", admin.read("id"), "n1") == "False\n"
    assert answers("n1", user.read("id"), "n2") == "False\n"
    assert answers("n2", user.read("id"), "n1") == "False\n"


def test_the_gateway_refuses_a_call_that_is_too_large_or_not_http(cluster, user):
    user.write(
        "call",
        f"""
        #!/usr/bin/python3
        import socket, sys
        line = socket.socket(socket.AF_UNIX); line.connect("{cluster.site.home}/run/lines")
        line.sendall(b"POST / HTTP/1.0\\r\\nContent-Length: %s\\r\\n\\r\\n" % sys.argv[1].encode())
        print(line.recv(200))
        """,
    )
    assert "The call is too large" in user("./call 99999999999")
    assert user("./call many") == "b''\n"


def test_only_the_gateway_may_name_another_caller(cluster, user):
    user.write(
        "claim",
        f"""
        #!/usr/bin/python3
        import socket
        body = b"name 6\\nsbatcharguments 12\\n--wrap\\0true\\0"
        line = socket.socket(socket.AF_UNIX); line.connect("{cluster.site.home}/run/socket")
        line.sendall(b'POST / HTTP/1.0\\r\\nFairway-Caller: ["root", 0]\\r\\n'
                     b'Content-Length: %d\\r\\n\\r\\n%s' % (len(body), body))
        print(line.makefile().read().partition("batch job")[2])
        """,
    )
    assert cluster.site.job(user.submit("./claim"))["user"] == user.account
