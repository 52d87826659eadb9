"""Nodes, queues, and what is booked on them."""

from datetime import timedelta

from django.urls import path
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.errors import checked
from scheduling.cluster import occupancy
from scheduling.config import cluster_config


class Amounts(serializers.Serializer[occupancy.Amounts]):
    cores = serializers.IntegerField()
    mem_bytes = serializers.IntegerField()
    gpus = serializers.IntegerField()


class Node(serializers.Serializer[occupancy.NodeUse]):
    name = serializers.CharField()
    state = serializers.ChoiceField(("idle", "mixed", "full", "down", "drained", "unavailable"))
    note = serializers.CharField()
    features = serializers.ListField(child=serializers.CharField())
    total, used = Amounts(), Amounts()
    load = serializers.FloatField(allow_null=True)


class Queue(serializers.Serializer[occupancy.QueueUse]):
    name = serializers.CharField()
    takes_jobs, starts_jobs = serializers.BooleanField(), serializers.BooleanField()
    route_to = serializers.ListField(child=serializers.CharField())
    min_walltime_seconds = serializers.IntegerField(allow_null=True)
    max_walltime_seconds = serializers.IntegerField(allow_null=True)
    total, free = Amounts(), Amounts()
    running, waiting = serializers.IntegerField(), serializers.IntegerField()


class Booking(serializers.Serializer[occupancy.Booking]):
    kind = serializers.ChoiceField(("running", "reservation", "protected"))
    id = serializers.IntegerField()
    name, user = serializers.CharField(), serializers.CharField()
    starts_at, ends_at = serializers.DateTimeField(), serializers.DateTimeField(allow_null=True)
    cores = serializers.DictField(child=serializers.IntegerField(), help_text="By node.")


class Horizon(serializers.Serializer[None]):
    hours = serializers.IntegerField(default=24, min_value=1, max_value=8784)


class Nodes(APIView):
    @extend_schema(responses=Node(many=True))
    def get(self, request: Request) -> Response:
        """Every node that runs jobs, with what is in use on it."""
        return Response([Node(node).data for node in occupancy.nodes()])


class Queues(APIView):
    @extend_schema(responses=Queue(many=True))
    def get(self, request: Request) -> Response:
        """Every queue, with what its nodes in service have free."""
        queues = occupancy.queues(cluster_config.current(), occupancy.nodes())
        return Response([Queue(queue).data for queue in queues])


class Timeline(APIView):
    @extend_schema(parameters=[Horizon], responses=Booking(many=True))
    def get(self, request: Request) -> Response:
        """Running jobs, and the reservations and protected starts of the next hours."""
        query = checked(Horizon(data=request.query_params))
        until = timezone.now() + timedelta(hours=query["hours"])
        bookings = occupancy.bookings(cluster_config.current(), until)
        return Response(serializers.ListSerializer(bookings, child=Booking()).data)


urlpatterns = [
    path("nodes/", Nodes.as_view()),
    path("queues/", Queues.as_view()),
    path("timeline/", Timeline.as_view()),
]
