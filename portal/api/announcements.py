"""The API's list of current announcements."""

from django.db.models import QuerySet
from django.urls import path
from rest_framework import generics, serializers

from scheduling.models import Announcement


class AnnouncementSerializer(serializers.ModelSerializer[Announcement]):
    class Meta:
        model = Announcement
        fields = read_only_fields = ("id", "title", "text", "level", "starts_at", "ends_at")


class AnnouncementListView(generics.ListAPIView[Announcement]):
    """What the admins are telling every user now. Titles and texts are plain text."""

    serializer_class = AnnouncementSerializer
    filter_backends = ()

    def get_queryset(self) -> QuerySet[Announcement]:
        return Announcement.current()


urlpatterns = [path("announcements/", AnnouncementListView.as_view())]
