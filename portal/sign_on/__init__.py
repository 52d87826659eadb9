"""Authentication: local passwords, LDAP, OpenID Connect, lock-outs, and provisioning users.

A source, in this package, is an LDAP directory or an OpenID Connect provider.
"""
