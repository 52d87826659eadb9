"""Asking an OpenID Connect provider, by mozilla-django-oidc. Imported only by a site that has one.

Added to the library are discovery, and the checks of a token's issuer, audience and subject.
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

from portal.sign_on.config import Provider, is_safe_address
from portal.sign_on.person import NotLetIn, Person, Unusable
from scheduling.core.errors import excerpt, printable

TIMEOUT_SECONDS = 5
AWAY_SECONDS = 1800  # That someone may spend at the provider.
CLOCKS_SECONDS = 120
_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512")
_ENDPOINTS = ("authorization_endpoint", "token_endpoint", "jwks_uri")
Claims = dict[str, Any]


def discover(source: Provider) -> Claims:
    """Raises Unusable."""
    url = f"{source.issuer.rstrip('/')}/.well-known/openid-configuration"
    try:
        answer = requests.get(url, timeout=TIMEOUT_SECONDS, verify=source.ca_file or True)
        answer.raise_for_status()
        facts = dict(answer.json())
    except requests.exceptions.SSLError:
        advice = "check its name, or set FAIRWAY_OIDC_CA_FILE"
        raise Unusable(f"the certificate of {source.issuer} is not trusted: {advice}") from None
    except (OSError, ValueError, TypeError) as error:
        why = "no answer" if isinstance(error, requests.ConnectionError) else excerpt(str(error))
        raise Unusable(f"{url} cannot be read ({why}): check FAIRWAY_OIDC_ISSUER") from None
    if (issuer := str(facts.get("issuer"))).rstrip("/") != source.issuer.rstrip("/"):
        raise Unusable(f"it calls itself {excerpt(issuer)}: set FAIRWAY_OIDC_ISSUER to that")
    for name in (*_ENDPOINTS, *facts.keys() & {"userinfo_endpoint"}):
        if not is_safe_address(str(facts.get(name))):
            raise Unusable(f"{url} has no {name} with https: correct the provider's settings")
    return facts


class _Configured:
    """The library reads its settings through one method."""

    def __init__(self, source: Provider) -> None:
        self.source, self.facts = source, (facts := discover(source))
        methods = facts.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        self._settings = {
            "OIDC_OP_AUTHORIZATION_ENDPOINT": facts["authorization_endpoint"],
            "OIDC_OP_TOKEN_ENDPOINT": facts["token_endpoint"],
            "OIDC_OP_USER_ENDPOINT": facts.get("userinfo_endpoint"),
            "OIDC_OP_JWKS_ENDPOINT": facts["jwks_uri"],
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


class _Departure(_Configured, OIDCAuthenticationRequestView):  # type: ignore[misc]
    pass


class _Return(_Configured, OIDCAuthenticationBackend):  # type: ignore[misc]
    def get_token(self, payload: Claims) -> Any:
        """RFC 6749 escapes the secret in a header, but some providers want it as it is."""
        escaped = quote_plus(secret := self.source.client_secret)
        if escaped != secret and self.get_settings("OIDC_TOKEN_USE_BASIC_AUTH"):
            with suppress(requests.HTTPError):
                return super().get_token(payload | {"client_secret": escaped})
        return super().get_token(payload)

    def get_payload_data(self, token: str, key: Any) -> Claims:
        claims: Claims = jwt.decode(
            token,
            key,
            algorithms=_ALGORITHMS,
            issuer=self.facts["issuer"],
            audience=self.source.client_id,
            leeway=CLOCKS_SECONDS,
            options={"require": ["exp", "sub"]},
        )
        if claims.get("azp", self.source.client_id) != self.source.client_id:
            raise SuspiciousOperation("the token was made for another client")
        return claims

    def get_or_create_user(self, access_token: str, id_token: str, payload: Claims) -> Claims:
        """Only the claims: provisioning.py finds the user."""
        more = self.OIDC_OP_USER_ENDPOINT and self.get_userinfo(access_token, id_token, payload)
        if more and more["sub"] != payload["sub"]:
            raise ValueError("the token and the user's details are about different people")
        given = {name: value for name, value in (more or {}).items() if value is not None}
        return {**payload, **given, "iss": payload["iss"]}


def send_there(request: HttpRequest, source: Provider) -> HttpResponse:
    """Raises Unusable."""
    response: HttpResponse = _Departure(source).get(request)
    if not request.user.is_authenticated:  # Anybody can make these, so they must not pile up.
        request.session.set_expiry(AWAY_SECONDS)
        SessionStore.clear_expired()
    return response


def receive(request: HttpRequest, source: Provider) -> Person:
    """Raises NotLetIn and Unusable."""
    begun = request.session.get("oidc_states", {}).pop(request.GET.get("state"), None)
    if not begun:
        raise NotLetIn("That sign-in was not begun in this browser, or took too long. Try again.")
    request.session.modified = True
    if (error := request.GET.get("error")) == "access_denied":
        raise NotLetIn("The identity provider did not sign you in.")
    if error or not request.GET.get("code"):
        said = f"{error or 'no code'} {request.GET.get('error_description', '')}"
        raise Unusable(f"it answered: {printable(said[:300])}")
    try:
        claims = _Return(source).authenticate(
            request, nonce=begun["nonce"], code_verifier=begun["code_verifier"]
        )
    except (OSError, ValueError, KeyError, TypeError, jwt.PyJWTError, SuspiciousOperation) as fault:
        raise Unusable(printable(f"{type(fault).__name__}: {fault}"[:500])) from None
    return _person(source, claims)


def _person(source: Provider, claims: Claims) -> Person:
    def text(name: str) -> str:
        is_verified = str(claims.get("email_verified")).lower() == "true"
        value = claims.get(name) if name != "email" or is_verified else ""
        return value if isinstance(value, str) else ""

    if not 0 < len(subject := text("sub")) <= 255 or not subject.isprintable():
        raise Unusable("its token has no usable subject")
    groups, why_unknown = _groups(source, claims)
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
        why_groups_unknown=why_unknown,
    )


def _groups(source: Provider, claims: Claims) -> tuple[frozenset[str], str]:
    """The person's groups, or why they are unknown.

    For someone in over 200 groups, Entra ID sends `_claim_names` or `hasgroups` and no list.
    """
    value = claims.get(source.groups)
    listed = value if isinstance(value, list) else [] if value in (None, "") else [value]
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
