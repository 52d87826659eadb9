"""The commands outside the cluster, with a token."""

import urllib.request

import pytest


@pytest.fixture
def laptop(sh):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    (sh.directory / "fairway.pyz").write_bytes(direct.open(f"{sh.site.url}/fairway.pyz").read())
    token = sh.site.fairway("token", sh.account).stdout
    settings = {"PATH": "/usr/bin:/bin", "FAIRWAY_URL": sh.site.url, "FAIRWAY_TOKEN": token}
    return lambda command, **more: sh.run(f"python3 fairway.pyz {command}", **settings | more)


def test_it_names_a_remote_directory_and_exports_no_environment(sh, laptop, world):
    remote = world.directory()
    sh.write("job.sh", "#!/bin/sh\r\necho $PWD [$PRIVATE$FAIRWAY_TOKEN]\r\nexit 4\r\n")
    done = laptop("sbatch -W -o out job.sh", FAIRWAY_DIRECTORY=str(remote), PRIVATE="x")
    assert (done.returncode, (remote / "out").read_text()) == (4, f"{remote} []\n")
    assert laptop(f"qcat {done.stdout.split()[-1]}").stdout == f"{remote} []\n"


def test_what_it_cannot_do_is_refused_with_the_cause(laptop):
    assert "does not know the token" in laptop("squeue", FAIRWAY_TOKEN="wrong").stderr
    assert "must start with https://" in laptop("squeue", FAIRWAY_URL="http://hub.invalid").stderr
    assert "log in to one" in laptop("srun hostname").stderr
    assert "FAIRWAY_TOKEN" in laptop("").stderr
