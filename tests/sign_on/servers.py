"""A real directory and a real OpenID Connect provider, on loopback."""

import base64
import itertools
import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import urljoin

import requests

from tests.support import needs
from tests.support.waiting import free_port, is_listening, until

PASSWORD = "pässword of the directory"
_numbers = itertools.count(52000)


def certificate(directory, name="certificate"):
    """One for 127.0.0.1 that is its own authority, and its key."""
    paths = directory / f"{name}.pem", directory / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-nodes", "-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [*command, "-out", paths[0], "-keyout", paths[1]], check=True, capture_output=True
    )
    return paths


class Slapd:
    """Only its `reader` can search it. Each test has a branch of its own."""

    def __init__(self, directory):
        self.port, self.tls_port = free_port(), free_port()
        self.url = f"ldap://127.0.0.1:{self.port}"
        self.certificate, key = certificate(directory)
        schemas = ("core", "cosine", "nis", "inetorgperson")
        (directory / "slapd.conf").write_text(
            "".join(f"include /etc/ldap/schema/{name}.schema\n" for name in schemas)
            + f"TLSCertificateFile {self.certificate}\nTLSCertificateKeyFile {key}\n"
            # As in Active Directory, a name with no password is let in, as nobody.
            "allow bind_anon_dn\nsizelimit 120\nmodulepath /usr/lib/ldap\nmoduleload back_mdb\n"
            f'database mdb\ndbnosync\nsuffix "dc=test"\ndirectory {directory}\n'
            'rootdn "cn=root,dc=test"\nrootpw root\n'
            "access to attrs=userPassword by * auth\n"
            'access to * by dn.exact="cn=reader,dc=test" read by * none\n'
        )
        urls = f"{self.url} ldaps://127.0.0.1:{self.tls_port} ldaps://127.0.0.2:{self.tls_port}"
        command = [needs.SLAPD, "-d", "0", "-f", directory / "slapd.conf", "-h", urls]
        self.process = subprocess.Popen(command)
        until(lambda: is_listening(self.port), "slapd")
        self.add("dc=test", objectClass=["dcObject", "organization"], o="Test")
        self.add("cn=reader,dc=test", objectClass="person", sn="-", userPassword="reader's secret")

    def tool(self, name, *arguments, text=""):
        command = [name, "-x", "-H", self.url, "-D", "cn=root,dc=test", "-w", "root", *arguments]
        done = subprocess.run(command, input=text, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr

    def add(self, dn, **attributes):
        self.tool("ldapadd", text=ldif(dn, **attributes))
        return dn

    def stop(self):
        self.process.kill()
        self.process.wait()


def ldif(dn, **attributes):
    return "".join(
        f"{name}:: {base64.b64encode(str(value).encode()).decode()}\n"
        for name, values in {"dn": dn, **attributes}.items()
        for value in (values if isinstance(values, list) else [values])
    )


class Branch:
    def __init__(self, slapd):
        self.slapd = slapd
        self.base = slapd.add(f"ou={next(_numbers)},dc=test", objectClass="organizationalUnit")
        self.variables = {"URL": slapd.url, "BASE": self.base, "BIND_DN": "cn=reader,dc=test"}
        self.variables["BIND_PASSWORD"] = "reader's secret"

    def dn(self, name):
        return f"uid={name},{self.base}"

    def person(self, name, **more):
        entry = {"objectClass": ["inetOrgPerson", "posixAccount"], "cn": name, "sn": "Berg"}
        entry |= {"uidNumber": next(_numbers), "gidNumber": 100, "homeDirectory": "/nowhere"}
        entry |= {"mail": "someone@example.org", "userPassword": PASSWORD}
        return self.slapd.add(self.dn(name), **entry | more)

    def group(self, name, kind="groupOfNames", **attributes):
        return self.slapd.add(f"cn={name},{self.base}", objectClass=kind, **attributes)

    def remove(self, *dns):
        self.slapd.tool("ldapdelete", *dns)

    def rename(self, old, new):
        self.slapd.tool("ldapmodrdn", "-r", self.dn(old), f"uid={new}")


class Provider:
    """django-oauth-toolkit, in a process of its own and with TLS: see provider_site.py."""

    def __init__(self, directory):
        self._claims, port = directory / "claims.json", free_port()
        self.certificate, _ = certificate(directory)
        self.issuer = f"https://127.0.0.1:{port}/o"
        self.variables = {"ISSUER": self.issuer, "CA_FILE": str(self.certificate)}
        self.variables |= {"CLIENT_ID": "fairway", "CLIENT_SECRET": "a+secret/of 100%41"}
        command = [sys.executable, Path(__file__).parent / "provider_site.py", str(port)]
        with open(log := directory / "log", "w") as file:
            self._process = subprocess.Popen(command, cwd=directory, stderr=file)
        until(lambda: is_listening(port) or self._process.poll() is not None, log.read_text)
        assert self._process.poll() is None, log.read_text()

    def will_say(self, **claims):
        self._claims.write_text(json.dumps(claims))

    def visit(self, url, **claims):
        """Sign in as a browser does. Returns the address to which it is sent back."""
        self.will_say(**claims)
        with requests.Session() as browser:
            browser.trust_env, browser.verify = False, str(self.certificate)
            page = browser.get(url)
            assert page.ok, page.text
            form = {"username": "someone", "password": "secret"}
            signed_in = browser.post(page.url, form, allow_redirects=False)
            onward = urljoin(url, signed_in.headers["Location"])
            return browser.get(onward, allow_redirects=False).headers["Location"]

    def stop(self):
        self._process.kill()
        self._process.wait()
