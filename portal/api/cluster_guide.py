"""The facts of the page "Using this cluster"."""

from django.urls import path
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.serializers import BooleanField, CharField, IntegerField
from rest_framework.views import APIView

from portal.api.access import caller
from portal.cluster_guide import guide, hardware, queues, scripts
from scheduling.config import cluster_config


def _names(text: str = "") -> serializers.ListField:
    return serializers.ListField(child=CharField(), help_text=text or None)


def _amount(text: str = "Null is no limit.") -> IntegerField:
    return IntegerField(allow_null=True, help_text=text)


def _size() -> IntegerField:
    return _amount("Null until a node has been reached.")


class LoginHost(serializers.Serializer[guide.LoginHost]):
    name, command = CharField(), CharField()


class QueueSize(serializers.Serializer[queues.Size]):
    """Those named for a node are the most that one has."""

    nodes, cores = IntegerField(), _size()
    node_cores, node_mem_bytes, node_gpus = _size(), _size(), IntegerField()
    default_mem_bytes = IntegerField(help_text="For each chunk, slot or task.")


class QueueTerms(serializers.Serializer[queues.QueueTerms]):
    name, is_default, starts_jobs = CharField(), BooleanField(), BooleanField()
    only_for = _names("Those of your projects that it takes. Empty if it takes them all.")
    route_to = _names("For a routing queue: the first of these that admits a job gets it.")
    min_walltime_seconds, max_walltime_seconds = _amount(), _amount()
    default_walltime_seconds = _amount("Null is no limit, or a route's destination's default.")
    max_array_size, size = IntegerField(), QueueSize(allow_null=True)
    priority, urgent, preemption = IntegerField(), BooleanField(), CharField()


class Cap(serializers.Serializer[queues.Cap]):
    """An empty queue or project is any."""

    queue, project, by_lead = CharField(), CharField(), BooleanField()
    per = CharField(help_text="user or project. Empty if all jobs that match count together.")
    running_jobs, queued_jobs, queued_tasks = _amount(), _amount(), _amount()
    cores, gpus, core_hours = _amount(), _amount(), _amount()
    core_seconds_used = _amount("By you, against a cap on core-hours.")


class Balance(serializers.Serializer[guide.Balance]):
    """What running jobs have run since the last midnight has not been charged yet."""

    name, description, is_default = CharField(), CharField(), BooleanField()
    core_seconds_left, gpu_seconds_left = _amount(), _amount()


class NodeKind(serializers.Serializer[hardware.NodeKind]):
    names, count = CharField(), IntegerField()
    cores, mem_bytes, gpus, gpu_models = _size(), _size(), IntegerField(), _names()
    arch, features, resources = CharField(), _names(), serializers.DictField(child=CharField())
    queues, jobs_per_core = _names(), IntegerField()
    workstation, shared_files = BooleanField(), BooleanField()


class Extra(serializers.Serializer[hardware.Extra]):
    """Something to ask for, with each system's option for it."""

    name, description = CharField(), CharField()
    pbs, sge, slurm = CharField(), CharField(), CharField()


class ParallelEnvironment(serializers.Serializer[hardware.Environment]):
    name, rule, description, queues = CharField(), CharField(), CharField(), _names()


class Example(serializers.Serializer[scripts.Example]):
    dialect, title, command, script = CharField(), CharField(), CharField(), CharField()
    problem = CharField(help_text="Why the site would take no script, if that is empty.")


class Guide(serializers.Serializer[guide.Guide]):
    site, flavour, account, url = CharField(), CharField(), CharField(), CharField()
    login_hosts = LoginHost(many=True)
    path_command = CharField(help_text="For the portal's host, if there is no login host.")
    default_cores, api_requests_a_minute = IntegerField(), IntegerField()
    queues, limits, projects = QueueTerms(many=True), Cap(many=True), Balance(many=True)
    nodes, extras = NodeKind(many=True), Extra(many=True)
    parallel_environments, examples = ParallelEnvironment(many=True), Example(many=True)


class Using(APIView):
    @extend_schema(
        parameters=[OpenApiParameter("queue", str, description="For the example scripts.")],
        responses=Guide,
    )
    def get(self, request: Request) -> Response:
        """How to connect; your queues, limits and projects; the hardware; and a first script."""
        queue = request.query_params.get("queue", "")
        return Response(Guide(guide.guide(caller(request), cluster_config.current(), queue)).data)


urlpatterns = [path("using/", Using.as_view())]
