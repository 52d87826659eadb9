"""The page "Using this cluster". Its facts come from portal/cluster_guide/."""

from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import render
from django.urls import path

from portal.cluster_guide.guide import build_guide
from portal.pages.requests import SignedInRequest
from scheduling.config import cluster_config

NODE_TYPES_SHOWN = 30
LOGIN_HOSTS_SHOWN = 4


@login_required
def guide_page(request: SignedInRequest) -> HttpResponse:
    facts = build_guide(request.user, cluster_config.current(), request.GET.get("queue", ""))
    context = {
        "guide": facts,
        "chosen": request.GET.get("queue", ""),
        "login_hosts": facts.login_hosts[:LOGIN_HOSTS_SHOWN],
        "kinds": facts.nodes[:NODE_TYPES_SHOWN],
        "other_nodes": sum(kind.count for kind in facts.nodes[NODE_TYPES_SHOWN:]),
    }
    return render(request, "cluster_guide/guide.html", context)


urlpatterns = [path("using/", guide_page, name="using")]
