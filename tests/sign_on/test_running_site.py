"""One real site, with a directory and a mail server."""

import re

import pytest
import requests

from tests.sign_on.conftest import variables
from tests.sign_on.servers import PASSWORD, Branch
from tests.support.servers import Smtp
from tests.support.site import Shell


def send(browser, url, **form):
    page = browser.get(url)
    return browser.post(page.url, {"csrfmiddlewaretoken": browser.cookies["csrftoken"], **form})


@pytest.mark.needs("slapd", "root", "postgresql")
def test_a_directory_user_runs_a_job_until_they_leave(world, new_site, slapd, request):
    directory, account, smtp = Branch(slapd), world.guest().name, Smtp().start()
    request.addfinalizer(smtp.stop)
    plain = dict.fromkeys(("uidNumber", "gidNumber", "homeDirectory"), [])  # noqa: RUF024
    entry = directory.person(account, objectClass="inetOrgPerson", **plain)
    directory.group("hpc-ocean", member=entry)
    site = new_site("postgresql-local", smtp)
    rules = {"account": "uid", "project_pattern": "hpc-(.+)"}
    site.environment |= variables("ldap", directory.variables, rules)
    site.environment["FAIRWAY_LOCKOUT_FAILURES"] = "1"
    site.up(
        f'[[nodes]]\nname = "n1"\n{site.node_keys(ssh=False)}[[projects]]\nname = "ocean"\n'
        '[[users]]\nname = "carl"\nemail = "carl@example.org"\n'
    )
    browser, login = requests.Session(), f"{site.url}/login/"
    browser.trust_env = False
    send(browser, f"{login}password/forgotten/", who="carl")
    link = re.search(r"http\S+", smtp.to("carl@example.org", 1)[0].get_content())[0]
    assert link.startswith(login) and "New password" in browser.get(link).text

    assert send(browser, login, username=account, password="a wrong guess").status_code == 429
    assert "may try again" in site.fairway("unlock", account.upper()).stdout
    assert send(browser, login, username=account, password=PASSWORD).url.endswith("/jobs/")
    shell = Shell(site, world.directory(), account)
    job = site.job(shell.finish("sbatch -o out --wrap 'id -un'"))
    assert (job["project"], shell.read("out")) == ("ocean", f"{account}\n")

    directory.remove(entry)
    assert f"Disabled {account}." in site.fairway("sync-directory").stdout
    assert "/login/" in browser.get(f"{site.url}/jobs/").url
    assert "not known to Fairway" in shell.run("squeue").stderr
    assert not re.search("Traceback|a wrong guess|reader's secret", site.log()), site.log()
