"""A real site's workers and commands. A directory user runs jobs in tests/deployment."""

import re

import pytest
import requests

from tests.sign_on.conftest import variables
from tests.sign_on.servers import PASSWORD, Branch
from tests.support.servers import Smtp


def send(browser, url, **form):
    page = browser.get(url)
    return browser.post(page.url, {"csrfmiddlewaretoken": browser.cookies["csrftoken"], **form})


@pytest.mark.needs("slapd")
def test_reset_mail_unlocking_and_leaving(new_site, slapd, request):
    directory, smtp = Branch(slapd), Smtp().start()
    request.addfinalizer(smtp.stop)
    entry, site = directory.person("ann"), new_site(smtp=smtp)
    site.environment |= variables("ldap", directory.variables) | {"FAIRWAY_LOCKOUT_FAILURES": "1"}
    site.up('[[users]]\nname = "carl"\nemail = "carl@example.org"\n')
    browser, login = requests.Session(), f"{site.url}/login/"
    browser.trust_env = False
    send(browser, f"{login}password/forgotten/", who="carl")
    link = re.search(r"http\S+", smtp.to("carl@example.org", 1)[0].get_content())[0]
    assert link.startswith(login) and "New password" in browser.get(link).text

    assert send(browser, login, username="ann", password="a wrong guess").status_code == 429
    assert "may try again" in site.fairway("unlock", "ANN").stdout
    assert send(browser, login, username="ann", password=PASSWORD).url.endswith("/jobs/")

    directory.remove(entry)
    assert "Disabled ann." in site.fairway("sync-directory").stdout
    assert "/login/" in browser.get(f"{site.url}/jobs/").url
    assert not re.search("Traceback|a wrong guess|reader's secret", site.log()), site.log()
