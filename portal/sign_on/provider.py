"""The OpenID Connect client. Only a site that has a provider imports this module.

It builds on mozilla-django-oidc, and adds discovery and the checks of a token's issuer, audience
and subject.
"""

from contextlib import suppress
from typing import Any
from urllib.parse import quote_plus

import jwt
import requests
from django.contrib.sessions.backends.db import SessionStore
from django.core.exceptions import SuspiciousOperation
from django.http import HttpRequest, HttpResponse
from mozilla_django_oidc.auth import OIDCAuthenticationBackend
from mozilla_django_oidc.views import OIDCAuthenticationRequestView

from portal.sign_on.config import Provider, is_secure_url
from portal.sign_on.person import AccessDeniedError, Person, SourceError
from scheduling.core.errors import excerpt, printable

TIMEOUT_SECONDS = 5
SIGN_IN_SECONDS = 1800  # How long someone may take to sign in at the provider.
CLOCK_SKEW_SECONDS = 120
_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512")
_ENDPOINTS = ("authorization_endpoint", "token_endpoint", "jwks_uri")
Claims = dict[str, Any]


def discover(source: Provider) -> Claims:
    """Fetch and validate the provider's metadata. Raises SourceError."""
    url = f"{source.issuer.rstrip('/')}/.well-known/openid-configuration"
    try:
        response = requests.get(url, timeout=TIMEOUT_SECONDS, verify=source.ca_file or True)
        response.raise_for_status()
        metadata = dict(response.json())
    except requests.exceptions.SSLError:
        advice = "check its name, or set FAIRWAY_OIDC_CA_FILE"
        raise SourceError(f"the certificate of {source.issuer} is not trusted: {advice}") from None
    except (OSError, ValueError, TypeError) as error:
        reason = "no answer" if isinstance(error, requests.ConnectionError) else excerpt(str(error))
        raise SourceError(f"{url} cannot be read ({reason}): check FAIRWAY_OIDC_ISSUER") from None
    issuer = str(metadata.get("issuer"))
    if issuer.rstrip("/") != source.issuer.rstrip("/"):
        raise SourceError(f"it calls itself {excerpt(issuer)}: set FAIRWAY_OIDC_ISSUER to that")
    for name in (*_ENDPOINTS, *metadata.keys() & {"userinfo_endpoint"}):
        if not is_secure_url(str(metadata.get(name))):
            raise SourceError(f"{url} has no {name} with https: correct the provider's settings")
    return metadata


class _ProviderSettings:
    """A mixin that gives the library's classes their settings from discovery, not from Django."""

    def __init__(self, source: Provider) -> None:
        self.source = source
        self.metadata = metadata = discover(source)
        methods = metadata.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        self._settings = {
            "OIDC_OP_AUTHORIZATION_ENDPOINT": metadata["authorization_endpoint"],
            "OIDC_OP_TOKEN_ENDPOINT": metadata["token_endpoint"],
            "OIDC_OP_USER_ENDPOINT": metadata.get("userinfo_endpoint"),
            "OIDC_OP_JWKS_ENDPOINT": metadata["jwks_uri"],
            "OIDC_RP_CLIENT_ID": source.client_id,
            "OIDC_RP_CLIENT_SECRET": source.client_secret,
            "OIDC_RP_SIGN_ALGO": "RS256",
            "OIDC_RP_SCOPES": " ".join(
                dict.fromkeys(["openid", *source.scopes.replace(",", " ").split()])
            ),
            "OIDC_AUTHENTICATION_CALLBACK_URL": "oidc-callback",
            "OIDC_TOKEN_USE_BASIC_AUTH": "client_secret_basic" in methods,
            "OIDC_USE_PKCE": True,
            "OIDC_VERIFY_SSL": source.ca_file or True,
            "OIDC_TIMEOUT": TIMEOUT_SECONDS,
        }
        super().__init__()

    def get_settings(self, name: str, default: Any = None) -> Any:
        return self._settings.get(name, default)


class _RequestView(_ProviderSettings, OIDCAuthenticationRequestView):  # type: ignore[misc]
    """The library's view that redirects a browser to the provider."""


class _Backend(_ProviderSettings, OIDCAuthenticationBackend):  # type: ignore[misc]
    """The library's backend, which here exchanges a code for verified claims and saves no user."""

    def get_token(self, payload: Claims) -> Any:
        """Exchange the code for tokens, trying the secret both escaped and as it is.

        RFC 6749 escapes the secret in a header, but some providers expect it unescaped.
        """
        secret = self.source.client_secret
        escaped = quote_plus(secret)
        if escaped != secret and self.get_settings("OIDC_TOKEN_USE_BASIC_AUTH"):
            with suppress(requests.HTTPError):
                return super().get_token(payload | {"client_secret": escaped})
        return super().get_token(payload)

    def get_payload_data(self, token: str, key: Any) -> Claims:
        """Verify the ID token's signature, issuer, audience and expiry, and return its claims."""
        claims: Claims = jwt.decode(
            token,
            key,
            algorithms=_ALGORITHMS,
            issuer=self.metadata["issuer"],
            audience=self.source.client_id,
            leeway=CLOCK_SKEW_SECONDS,
            options={"require": ["exp", "sub"]},
        )
        if claims.get("azp", self.source.client_id) != self.source.client_id:
            raise SuspiciousOperation("the token was made for another client")
        return claims

    def get_or_create_user(self, access_token: str, id_token: str, payload: Claims) -> Claims:
        """Return the claims in place of a user, whom provisioning.py finds or creates."""
        userinfo = self.OIDC_OP_USER_ENDPOINT and self.get_userinfo(access_token, id_token, payload)
        if userinfo and userinfo["sub"] != payload["sub"]:
            raise ValueError("the token and the user's details are about different people")
        given = {name: value for name, value in (userinfo or {}).items() if value is not None}
        return {**payload, **given, "iss": payload["iss"]}


def start_sign_in(request: HttpRequest, source: Provider) -> HttpResponse:
    """Return the redirect that starts a sign-in at the provider. Raises SourceError."""
    response: HttpResponse = _RequestView(source).get(request)
    # Anybody can create such a session, so they must not pile up.
    if not request.user.is_authenticated:
        request.session.set_expiry(SIGN_IN_SECONDS)
        SessionStore.clear_expired()
    return response


def finish_sign_in(request: HttpRequest, source: Provider) -> Person:
    """Return the person whom the provider has sent back.

    Raises AccessDeniedError and SourceError.
    """
    state = request.session.get("oidc_states", {}).pop(request.GET.get("state"), None)
    if not state:
        raise AccessDeniedError(
            "That sign-in was not begun in this browser, or took too long. Try again."
        )
    request.session.modified = True
    error = request.GET.get("error")
    if error == "access_denied":
        raise AccessDeniedError("The identity provider did not sign you in.")
    if error or not request.GET.get("code"):
        description = f"{error or 'no code'} {request.GET.get('error_description', '')}"
        raise SourceError(f"it answered: {printable(description[:300])}")
    try:
        claims = _Backend(source).authenticate(
            request, nonce=state["nonce"], code_verifier=state["code_verifier"]
        )
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        jwt.PyJWTError,
        SuspiciousOperation,
    ) as failure:
        raise SourceError(printable(f"{type(failure).__name__}: {failure}"[:500])) from None
    return _person(source, claims)


def _person(source: Provider, claims: Claims) -> Person:
    def text(name: str) -> str:
        """Return a claim if it is text. An email address counts only if it is verified."""
        is_verified = str(claims.get("email_verified")).lower() == "true"
        value = claims.get(name) if name != "email" or is_verified else ""
        return value if isinstance(value, str) else ""

    subject = text("sub")
    if not 0 < len(subject) <= 255 or not subject.isprintable():
        raise SourceError("its token has no usable subject")
    groups, unknown_reason = _groups(source, claims)
    return Person(
        source=source,
        issuer=claims["iss"],
        subject=subject,
        name=text(source.name),
        email=text("email"),
        first_name=text("given_name"),
        last_name=text("family_name"),
        account=text(source.account),
        groups=groups,
        why_groups_unknown=unknown_reason,
    )


def _groups(source: Provider, claims: Claims) -> tuple[frozenset[str], str]:
    """Return the names of the person's groups and "", or no names and why they are unknown.

    For someone in over 200 groups, Entra ID sends `_claim_names` or `hasgroups` and no list.
    """
    value = claims.get(source.groups)
    if isinstance(value, list):
        listed = value
    elif value in (None, ""):
        listed = []
    else:
        listed = [value]
    if names := frozenset(group for group in listed if isinstance(group, str)):
        return names, ""
    elsewhere = claims.get("_claim_names")
    is_elsewhere = isinstance(elsewhere, dict) and source.groups in elsewhere
    if is_elsewhere or str(claims.get("hasgroups")).lower() == "true":
        return names, "the identity provider left the groups out, as it does if there are too many"
    if listed:
        return names, f"the identity provider's claim {source.groups} is not a list of names"
    if value is None and source.omits_empty_groups == "no":
        return names, f"the identity provider sent no claim called {source.groups}"
    return names, ""
