"""The commands of docs/installing.md, and the machines and servers that it says a site needs."""

import re
import subprocess
import sys
from pathlib import Path

import django

from tests.support.hosts import Network
from tests.support.machines import Machine

CHECKOUT = Path(__file__).parents[2]
PORTAL, DIRECTORY = "cluster.example.org", "ldap.example.org"
ACCOUNTS = {"hpcadmin": 20001, "researcher": 20002}
PASSWORD = "of the directory"
_PYTHON = f"python3.{sys.version_info.minor}"
_INSTALLED = f"""
    /usr/bin/{_PYTHON} -m venv --without-pip /opt/fairway
    cd /opt/fairway
    printf '/opt/source\\n/opt/libraries\\n' >lib/{_PYTHON}/site-packages/all.pth
    printf '#!/bin/sh\\nexec /opt/fairway/bin/python -I -m portal "$@"' >bin/fairway
    chmod 755 bin/fairway
"""
_SLAPD = """
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
include /etc/ldap/schema/nis.schema
TLSCertificateFile /root/fullchain.pem
TLSCertificateKeyFile /root/privkey.pem
modulepath /usr/lib/ldap
moduleload back_mdb
database mdb
suffix dc=example,dc=org
directory /tmp
"""
_ENTRIES = f"""
dn: dc=example,dc=org
objectClass: domain

dn: uid=researcher,dc=example,dc=org
objectClass: account
objectClass: posixAccount
cn: Researcher
uidNumber: {ACCOUNTS["researcher"]}
gidNumber: {ACCOUNTS["researcher"]}
homeDirectory: /home/researcher
userPassword: {PASSWORD}

dn: cn=hpc-physics,dc=example,dc=org
objectClass: posixGroup
gidNumber: 30000
memberUid: researcher
"""


def step(title):
    """The commands beneath a heading."""
    sections = (CHECKOUT / "docs/installing.md").read_text().split("\n## ")
    (section,) = (text for text in sections if text.startswith(title))
    return "".join(re.findall(r"^```sh\n(.*?)^```", section, re.M | re.S))


class DataCentre:
    def __init__(self, directory):
        self.network = Network(directory)
        self.homes, self._given = directory / "homes", directory / "given"
        self.homes.mkdir()
        self._given.mkdir(0o700)
        commands = [
            "ssh-keygen -q -t ed25519 -N '' -f id_ed25519",
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 90"
            f" -subj /CN={PORTAL} -addext subjectAltName=DNS:{PORTAL},DNS:{DIRECTORY}"
            " -keyout privkey.pem -out fullchain.pem",
        ]
        options = {"cwd": self._given, "check": True, "capture_output": True}
        subprocess.run(["sh", "-ec", "\n".join(commands)], **options)

    def machine(self, name):
        shared = {"/home": self.homes, "/mnt/given": self._given, "/opt/source": CHECKOUT}
        shared["/opt/libraries"] = Path(django.__file__).parents[1]
        accounts = "".join(f"useradd -m -s /bin/bash -u {n} {a}\n" for a, n in ACCOUNTS.items())
        prepare = f"""
            cd /root; rm -rf .ssh .bashrc .profile; mkdir -m 700 .ssh
            cp /mnt/given/id_ed25519 .ssh; cp /mnt/given/id_ed25519.pub .ssh/authorized_keys
            printf 'StrictHostKeyChecking accept-new\\nLogLevel ERROR\\n' >.ssh/config
            cp /mnt/given/*.pem .; cat fullchain.pem >>/etc/ssl/certs/ca-certificates.crt
            cp fullchain.pem /etc/ssl/certs/$(openssl x509 -hash -noout -in fullchain.pem).0
            {accounts}"""
        return Machine(self.network, name, shared, prepare)

    def install(self, machine):
        """In place of the step that downloads: what it leaves, made from this checkout."""
        machine(_INSTALLED)
        machine("systemctl start nginx postgresql")

    def serve_mail(self, machine):
        server = f"/usr/bin/{_PYTHON} -um aiosmtpd --nosetuid --listen 127.0.0.1:25"
        machine(f"systemd-run --unit mail --setenv PYTHONPATH=/opt/libraries {server}")

    def serve_directory(self, machine):
        machine("cat >slapd.conf", _SLAPD)
        machine("slapadd -f slapd.conf", _ENTRIES)
        machine("systemd-run --unit directory slapd -d 0 -f /root/slapd.conf -h ldaps:///")
        self.network.add_name(DIRECTORY, machine.address)

    def close(self):
        self.network.close()
