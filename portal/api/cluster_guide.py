"""The API's form of the page "Using this cluster"."""

from django.urls import path
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.serializers import BooleanField, CharField, DictField, IntegerField
from rest_framework.views import APIView

from portal.api.access import caller
from portal.cluster_guide import guide, hardware, queues, scripts
from scheduling.config import cluster_config


def _names(help_text: str = "") -> serializers.ListField:
    return serializers.ListField(child=CharField(), help_text=help_text or None)


def _amount(help_text: str = "Null is no limit.") -> IntegerField:
    return IntegerField(allow_null=True, help_text=help_text)


def _size() -> IntegerField:
    return _amount("Null until a node has been reached.")


class LoginHostSerializer(serializers.Serializer[guide.LoginHost]):
    name = CharField()
    command = CharField()


class QueueSizeSerializer(serializers.Serializer[queues.QueueSize]):
    """Those named for a node are the most that one has."""

    nodes = IntegerField()
    cores = _size()
    node_cores = _size()
    node_mem_bytes = _size()
    node_gpus = IntegerField()
    default_mem_bytes = IntegerField(help_text="For each chunk, slot or task.")


class QueueTermsSerializer(serializers.Serializer[queues.QueueTerms]):
    name = CharField()
    is_default = BooleanField()
    starts_jobs = BooleanField()
    only_for = _names("Those of your projects that it takes. Empty if it takes them all.")
    route_to = _names("For a routing queue: the first of these that admits a job gets it.")
    min_walltime_seconds = _amount()
    max_walltime_seconds = _amount()
    default_walltime_seconds = _amount("Null is no limit, or a route's destination's default.")
    max_array_size = IntegerField()
    size = QueueSizeSerializer(allow_null=True)
    priority = IntegerField()
    urgent = BooleanField()
    preemption = CharField()


class CapSerializer(serializers.Serializer[queues.UserLimit]):
    """An empty queue or project is any."""

    queue = CharField()
    project = CharField()
    by_lead = BooleanField()
    qos = CharField()
    per = CharField(help_text="user, project or job. Empty if all jobs that match count together.")
    running_jobs = _amount()
    queued_jobs = _amount()
    queued_tasks = _amount()
    cores = _amount()
    gpus = _amount()
    mem_bytes = _amount()
    nodes = _amount()
    resources = DictField(help_text="Caps on types of GPU and on the site's own resources.")
    core_hours = _amount()
    core_seconds_used = _amount("By you, against a cap on core-hours.")


class BalanceSerializer(serializers.Serializer[guide.Balance]):
    """What running jobs have run since the last midnight has not been charged yet."""

    name = CharField()
    description = CharField()
    is_default = BooleanField()
    core_seconds_left = _amount()
    gpu_seconds_left = _amount()


class NodeKindSerializer(serializers.Serializer[hardware.NodeGroup]):
    names = CharField()
    count = IntegerField()
    cores = _size()
    mem_bytes = _size()
    gpus = IntegerField()
    gpu_models = _names()
    gpu_types = serializers.DictField(child=IntegerField())
    arch = CharField()
    features = _names()
    resources = serializers.DictField(child=CharField())
    queues = _names()
    jobs_per_core = IntegerField()
    workstation = BooleanField()
    shared_files = BooleanField()


class ExtraSerializer(serializers.Serializer[hardware.RequestableResource]):
    """Something to ask for, with each system's option for it."""

    name = CharField()
    description = CharField()
    pbs = CharField()
    sge = CharField()
    slurm = CharField()


class ParallelEnvironmentSerializer(serializers.Serializer[hardware.Environment]):
    name = CharField()
    rule = CharField()
    description = CharField()
    queues = _names()


class ExampleSerializer(serializers.Serializer[scripts.Example]):
    dialect = CharField()
    title = CharField()
    command = CharField()
    script = CharField()
    problem = CharField(help_text="Why the site would take no script, if that is empty.")


class GuideSerializer(serializers.Serializer[guide.Guide]):
    site = CharField()
    flavour = CharField()
    account = CharField()
    url = CharField()
    login_hosts = LoginHostSerializer(many=True)
    path_command = CharField(help_text="For the portal's host, if there is no login host.")
    default_cores = IntegerField()
    api_requests_a_minute = IntegerField()
    queues = QueueTermsSerializer(many=True)
    limits = CapSerializer(many=True)
    projects = BalanceSerializer(many=True)
    billing = serializers.ListField(child=CharField(), help_text="What a job pays for, in words.")
    nodes = NodeKindSerializer(many=True)
    extras = ExtraSerializer(many=True)
    parallel_environments = ParallelEnvironmentSerializer(many=True)
    examples = ExampleSerializer(many=True)


class ClusterGuideView(APIView):
    """What the caller needs to know to use this cluster."""

    @extend_schema(
        parameters=[OpenApiParameter("queue", str, description="For the example scripts.")],
        responses=GuideSerializer,
    )
    def get(self, request: Request) -> Response:
        """How to connect; your queues, limits and projects; the hardware; and a first script."""
        queue = request.query_params.get("queue", "")
        return Response(
            GuideSerializer(
                guide.build_guide(caller(request), cluster_config.current(), queue)
            ).data
        )


urlpatterns = [path("using/", ClusterGuideView.as_view())]
