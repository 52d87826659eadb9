"""The authentication backend for a name and a password."""

from django.contrib.auth import user_login_failed
from django.contrib.auth.backends import AllowAllUsersModelBackend
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest

from portal.sign_on import provisioning
from portal.sign_on.config import Directory
from portal.sign_on.models import Identity, configured_sources
from portal.sign_on.person import AccessDeniedError, SourceError

MAX_CREDENTIAL_LENGTH = 4096


class Passwords:
    """Checks local passwords first and LDAP second, so that local admins never wait for LDAP."""

    def authenticate(self, request: HttpRequest, username: str, password: str) -> User:
        """Return the user.

        Raises PermissionDenied for wrong credentials, AccessDeniedError for a user who may not sign
        in, and SourceError if the directory cannot be used.
        """
        # An LDAP server would drop the connection.
        if max(len(username), len(password)) > MAX_CREDENTIAL_LENGTH:
            raise PermissionDenied
        # PostgreSQL's iexact matches more names than lower() does, so filter again.
        matches = User.objects.filter(username__iexact=username)
        namesakes = [
            candidate for candidate in matches if candidate.username.lower() == username.lower()
        ]
        name = namesakes[0].username if len(namesakes) == 1 else username
        user = AllowAllUsersModelBackend().authenticate(request, name, password)
        if user and not Identity.linked(user).exists():
            if not user.is_active:
                raise AccessDeniedError(provisioning.DISABLED)
            return user
        source = configured_sources().get("ldap")
        if isinstance(source, Directory):
            from portal.sign_on import directory, directory_sync

            try:
                with directory.open_client(source) as client:
                    person = client.sign_in(username, password)
            except SourceError:
                # An outage must not lock out the directory's users. But a failure still counts for
                # a user with a local password, or that could be guessed freely meanwhile.
                if any(candidate.has_usable_password() for candidate in namesakes):
                    credentials = {"username": username}
                    user_login_failed.send(__name__, credentials=credentials, request=request)
                raise
            if person:
                user = provisioning.admit(person)
                directory_sync.ensure_scheduled()
                return user
        raise PermissionDenied  # The next backend is only for sessions, and must not be asked.
