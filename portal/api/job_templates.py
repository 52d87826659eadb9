"""The API for job templates: stored ones, built-in ones, and filling one in."""

from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import generics, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.access import caller
from portal.api.composer import ScriptSerializer, script_data, text_dict_input
from portal.api.errors import validated
from portal.api.serializers import ListInput
from portal.composer import templates
from portal.composer.built_in import BUILT_IN
from scheduling.config import cluster_config
from scheduling.core.errors import printable
from scheduling.dialects import DIALECTS
from scheduling.dialects.template_parameters import MAX_PARAMETERS
from scheduling.models import Project, Template


class TemplateParameterSerializer(serializers.Serializer[None]):
    name = serializers.CharField(help_text="Of the shell variable.")
    default = serializers.CharField(allow_blank=True, default="")
    label = serializers.CharField(allow_blank=True, default="")  # type: ignore[assignment]


class StoredTemplateSerializer(serializers.ModelSerializer[Template]):
    owner = serializers.CharField(source="owner.username", read_only=True)
    script = serializers.CharField(trim_whitespace=False)
    arguments = ListInput(
        child=serializers.CharField(allow_blank=True, trim_whitespace=False), required=False
    )
    parameters = ListInput(
        child=TemplateParameterSerializer(), required=False, max_length=MAX_PARAMETERS
    )
    project = serializers.CharField(
        required=False, allow_null=True, help_text="Its members may use the template."
    )

    class Meta:
        model = Template
        fields = (
            *("id", "owner", "name", "description", "script", "parameters"),
            *("workdir", "arguments", "project", "site_wide"),
        )

    def validate_project(self, name: str | None) -> Project | None:
        if not name:
            return None
        project = Project.objects.filter(name=name).first()
        if not project:
            raise serializers.ValidationError(f"There is no project {printable(name[:64])}.")
        return project

    def validate_parameters(self, given: list[dict[str, str]]) -> list[dict[str, str]]:
        return [{"name": "", "default": "", "label": ""} | parameter for parameter in given]

    def create(self, data: dict[str, Any]) -> Template:
        return self.update(Template(owner=caller(self.context["request"])), data)

    def update(self, template: Template, data: dict[str, Any]) -> Template:
        user = caller(self.context["request"])
        templates.check_may_change(template, user)
        for name, value in data.items():
            setattr(template, name, value)
        try:
            template.clean()
        except ValidationError as error:
            raise serializers.ValidationError(error.message_dict) from None
        templates.save(template, user)
        return template


class BuiltInTemplateSerializer(serializers.Serializer[Any]):
    key = serializers.CharField()
    name = serializers.CharField()
    description = serializers.CharField()
    parameters = TemplateParameterSerializer(many=True)


class FillingSerializer(serializers.Serializer[None]):
    values = text_dict_input("For its parameters. One that is left out has its default.")
    dialect = serializers.ChoiceField(
        list(DIALECTS), required=False, help_text="For a template that is built in."
    )


class FilledSerializer(ScriptSerializer):
    workdir = serializers.CharField(help_text="Submit it and the arguments with the script.")
    arguments = serializers.ListField(child=serializers.CharField())


class _StoredTemplateView(generics.GenericAPIView[Template]):
    """Your templates, and those that are shared with you."""

    serializer_class = StoredTemplateSerializer
    queryset = Template.objects.none()

    def get_queryset(self) -> QuerySet[Template]:
        return Template.open_to(caller(self.request)) if self.request.user.pk else self.queryset


class TemplateListView(_StoredTemplateView, generics.ListCreateAPIView[Template]):
    pass


class TemplateDetailView(_StoredTemplateView, generics.RetrieveUpdateDestroyAPIView[Template]):
    def perform_destroy(self, template: Template) -> None:
        templates.check_may_change(template, caller(self.request))
        template.delete()


class BuiltInTemplateListView(APIView):
    """The built-in templates."""

    @extend_schema(responses=BuiltInTemplateSerializer(many=True))
    def get(self, request: Request) -> Response:
        """The templates that every site has."""
        return Response(BuiltInTemplateSerializer(list(BUILT_IN.values()), many=True).data)


class TemplateScriptView(APIView):
    """Fills in a template."""

    @extend_schema(request=FillingSerializer, responses=FilledSerializer)
    def post(self, request: Request, key: str) -> Response:
        """A script to submit, from a stored template's id or the key of one that is built in."""
        template = templates.find(key, caller(request))
        data = validated(FillingSerializer(data=request.data))
        values = data["values"]
        dialect = data.get("dialect")
        draft = templates.to_draft(template, values, dialect or "", cluster_config.current())
        return Response(
            script_data(draft) | {"workdir": template.workdir, "arguments": template.arguments}
        )


urlpatterns = [
    path("templates/", TemplateListView.as_view()),
    path("templates/built-in/", BuiltInTemplateListView.as_view()),
    path("templates/<int:pk>/", TemplateDetailView.as_view()),
    path("templates/<slug:key>/script/", TemplateScriptView.as_view()),
]
