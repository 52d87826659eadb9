"""Using this cluster."""

from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import render
from django.urls import path

from portal.cluster_guide.guide import guide
from portal.pages.requests import SignedIn
from scheduling.config import cluster_config

KINDS_SHOWN, LOGIN_HOSTS_SHOWN = 30, 4


@login_required
def page(request: SignedIn) -> HttpResponse:
    found = guide(request.user, cluster_config.current(), request.GET.get("queue", ""))
    context = {
        "guide": found,
        "chosen": request.GET.get("queue", ""),
        "login_hosts": found.login_hosts[:LOGIN_HOSTS_SHOWN],
        "kinds": found.nodes[:KINDS_SHOWN],
        "other_nodes": sum(kind.count for kind in found.nodes[KINDS_SHOWN:]),
    }
    return render(request, "using/using.html", context)


urlpatterns = [path("using/", page, name="using")]
