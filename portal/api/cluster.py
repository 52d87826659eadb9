"""The API for the cluster's state: nodes, queues, and the timeline of what is booked on them."""

from datetime import timedelta

from django.http import HttpResponseBase
from django.urls import path
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.access import caller
from portal.api.errors import validated
from portal.api.streaming import list_response
from scheduling.cluster import occupancy
from scheduling.config import cluster_config


class AmountsSerializer(serializers.Serializer[occupancy.Amounts]):
    cores = serializers.IntegerField()
    mem_bytes = serializers.IntegerField()
    gpus = serializers.IntegerField()


class NodeSerializer(serializers.Serializer[occupancy.NodeUsage]):
    name = serializers.CharField()
    state = serializers.ChoiceField(("idle", "mixed", "full", "down", "drained", "unavailable"))
    note = serializers.CharField()
    features = serializers.ListField(child=serializers.CharField())
    total = AmountsSerializer()
    used = AmountsSerializer()
    load = serializers.FloatField(allow_null=True)


class QueueSerializer(serializers.Serializer[occupancy.QueueUsage]):
    name = serializers.CharField()
    takes_jobs = serializers.BooleanField()
    starts_jobs = serializers.BooleanField()
    route_to = serializers.ListField(child=serializers.CharField())
    min_walltime_seconds = serializers.IntegerField(allow_null=True)
    max_walltime_seconds = serializers.IntegerField(allow_null=True)
    total = AmountsSerializer()
    free = AmountsSerializer()
    running = serializers.IntegerField()
    waiting = serializers.IntegerField()


class BookingSerializer(serializers.Serializer[occupancy.Booking]):
    kind = serializers.ChoiceField(("running", "reservation", "protected"))
    id = serializers.IntegerField()
    name = serializers.CharField()
    user = serializers.CharField()
    starts_at = serializers.DateTimeField()
    ends_at = serializers.DateTimeField(allow_null=True)
    cores = serializers.DictField(child=serializers.IntegerField(), help_text="By node.")


class TimelineQuerySerializer(serializers.Serializer[None]):
    hours = serializers.IntegerField(default=24, min_value=1, max_value=8784)


class NodeListView(APIView):
    """The cluster's nodes."""

    @extend_schema(responses=NodeSerializer(many=True))
    def get(self, request: Request) -> HttpResponseBase:
        """Every node that runs jobs, with what is in use on it."""
        return list_response(occupancy.node_usage(), NodeSerializer())


class QueueListView(APIView):
    """The cluster's queues."""

    @extend_schema(responses=QueueSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Every queue, with what its nodes in service have free."""
        queues = occupancy.queue_usage(cluster_config.current(), occupancy.node_usage())
        return Response([QueueSerializer(queue).data for queue in queues])


class TimelineView(APIView):
    """What is booked on the nodes."""

    @extend_schema(parameters=[TimelineQuerySerializer], responses=BookingSerializer(many=True))
    def get(self, request: Request) -> HttpResponseBase:
        """Running jobs, and the reservations and protected starts of the next hours."""
        query = validated(TimelineQuerySerializer(data=request.query_params))
        until = timezone.now() + timedelta(hours=query["hours"])
        bookings = occupancy.bookings(cluster_config.current(), until, caller(request))
        return list_response(bookings, BookingSerializer())


urlpatterns = [
    path("nodes/", NodeListView.as_view()),
    path("queues/", QueueListView.as_view()),
    path("timeline/", TimelineView.as_view()),
]
