"""The API for the caller's own settings and tokens."""

from django.db.models import QuerySet
from django.urls import path
from rest_framework import generics, serializers

from portal.api.access import caller
from scheduling.models import Preferences, Token


class MeSerializer(serializers.ModelSerializer[Preferences]):
    name = serializers.CharField(source="user.username", read_only=True)
    email = serializers.CharField(source="user.email", read_only=True)
    account = serializers.CharField(source="user.profile.account", read_only=True, allow_null=True)
    admin = serializers.BooleanField(source="user.is_superuser", read_only=True)

    class Meta:
        model = Preferences
        fields = ("name", "email", "account", "admin", "time_zone", "mail_events", "mail_to")


class OwnTokenSerializer(serializers.ModelSerializer[Token]):
    secret = serializers.CharField(
        read_only=True, default=None, allow_null=True, help_text="Given only as it is made."
    )

    class Meta:
        model = Token
        fields = ("id", "name", "created_at", "used_at", "secret")


class ProfileView(generics.RetrieveUpdateAPIView[Preferences]):
    """Who you are, and your settings."""

    serializer_class = MeSerializer
    http_method_names = ["get", "patch", "head", "options"]

    def get_object(self) -> Preferences:
        return Preferences.for_user(caller(self.request))


class _OwnTokenView(generics.GenericAPIView[Token]):
    """Your API tokens."""

    serializer_class = OwnTokenSerializer
    queryset = Token.objects.none()

    def get_queryset(self) -> QuerySet[Token]:
        return Token.objects.filter(user=self.request.user.pk)


class TokenListView(_OwnTokenView, generics.ListCreateAPIView[Token]):
    def perform_create(self, serializer: serializers.BaseSerializer[Token]) -> None:
        name = serializer.validated_data.get("name", "")
        serializer.instance, secret = Token.issue_named(caller(self.request), name)
        vars(serializer.instance)["secret"] = secret  # For this one answer: it is not stored.


class TokenDetailView(_OwnTokenView, generics.DestroyAPIView[Token]):
    pass


urlpatterns = [
    path("me/", ProfileView.as_view()),
    path("tokens/", TokenListView.as_view()),
    path("tokens/<int:pk>/", TokenDetailView.as_view()),
]
