"""Checking a name and a password: here first, so that local admins never wait for the directory."""

from django.contrib.auth import user_login_failed
from django.contrib.auth.backends import AllowAllUsersModelBackend
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest

from portal.sign_on import provisioning
from portal.sign_on.config import Directory
from portal.sign_on.models import Identity, configured
from portal.sign_on.person import NotLetIn, Unusable

LONGEST = 4096


class Passwords:
    def authenticate(self, request: HttpRequest, username: str, password: str) -> User:
        """Besides Django's refusal of a wrong password, it raises NotLetIn and Unusable."""
        if max(len(username), len(password)) > LONGEST:  # A directory would hang up.
            raise PermissionDenied
        found = User.objects.filter(username__iexact=username)  # PostgreSQL's notion is wider.
        alike = [each for each in found if each.username.lower() == username.lower()]
        name = alike[0].username if len(alike) == 1 else username
        user = AllowAllUsersModelBackend().authenticate(request, name, password)
        if user and not Identity.linked(user).exists():
            if not user.is_active:
                raise NotLetIn(provisioning.DISABLED)
            return user
        if isinstance(source := configured().get("ldap"), Directory):
            from portal.sign_on import directory, directory_sync

            try:
                with directory.visit(source) as visit:
                    person = visit.sign_in(username, password)
            except Unusable:
                # An outage locks out none of its users, but is no time to guess at the others'.
                if any(each.has_usable_password() for each in alike):
                    credentials = {"username": username}
                    user_login_failed.send(__name__, credentials=credentials, request=request)
                raise
            if person:
                user = provisioning.admit(person)
                directory_sync.keep_scheduled()
                return user
        raise PermissionDenied  # The next backend is only for sessions, and must not be asked.
