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
from portal.api.composer import Script, script_of, texts_in
from portal.api.errors import checked
from portal.composer import templates
from portal.composer.built_in import BUILT_IN
from scheduling.config import cluster_config
from scheduling.core.errors import printable
from scheduling.dialects import DIALECTS
from scheduling.models import Project, Template


class TemplateParameter(serializers.Serializer[None]):
    name = serializers.CharField(help_text="Of the shell variable.")
    default = serializers.CharField(allow_blank=True, default="")
    label = serializers.CharField(allow_blank=True, default="")  # type: ignore[assignment]


class StoredTemplate(serializers.ModelSerializer[Template]):
    owner = serializers.CharField(source="owner.username", read_only=True)
    script = serializers.CharField(trim_whitespace=False)
    arguments = serializers.ListField(
        child=serializers.CharField(allow_blank=True, trim_whitespace=False), required=False
    )
    parameters = serializers.ListField(child=TemplateParameter(), required=False)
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
        if name and not (project := Project.objects.filter(name=name).first()):
            raise serializers.ValidationError(f"There is no project {printable(name[:64])}.")
        return project if name else None

    def validate_parameters(self, given: list[dict[str, str]]) -> list[dict[str, str]]:
        return [{"name": "", "default": "", "label": ""} | found for found in given]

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


class BuiltInTemplate(serializers.Serializer[Any]):
    key = serializers.CharField()
    name = serializers.CharField()
    description = serializers.CharField()
    parameters = TemplateParameter(many=True)


class Filling(serializers.Serializer[None]):
    values = texts_in("For its parameters. One that is left out has its default.")
    dialect = serializers.ChoiceField(
        list(DIALECTS), required=False, help_text="For a template that is built in."
    )


class Filled(Script):
    workdir = serializers.CharField(help_text="Submit it and the arguments with the script.")
    arguments = serializers.ListField(child=serializers.CharField())


class _Stored(generics.GenericAPIView[Template]):
    """Your templates, and those that are shared with you."""

    serializer_class = StoredTemplate
    queryset = Template.objects.none()

    def get_queryset(self) -> QuerySet[Template]:
        return Template.open_to(caller(self.request)) if self.request.user.pk else self.queryset


class Templates(_Stored, generics.ListCreateAPIView[Template]):
    pass


class OneTemplate(_Stored, generics.RetrieveUpdateDestroyAPIView[Template]):
    def perform_destroy(self, template: Template) -> None:
        templates.check_may_change(template, caller(self.request))
        template.delete()


class BuiltInTemplates(APIView):
    @extend_schema(responses=BuiltInTemplate(many=True))
    def get(self, request: Request) -> Response:
        """The templates that every site has."""
        return Response(BuiltInTemplate(list(BUILT_IN.values()), many=True).data)


class Fill(APIView):
    @extend_schema(request=Filling, responses=Filled)
    def post(self, request: Request, key: str) -> Response:
        """A script to submit, from a stored template's id or the key of one that is built in."""
        template = templates.find(key, caller(request))
        filling = checked(Filling(data=request.data))
        values = filling["values"]
        dialect = filling.get("dialect")
        draft = templates.to_draft(template, values, dialect or "", cluster_config.current())
        return Response(
            script_of(draft) | {n: getattr(template, n) for n in ("workdir", "arguments")}
        )


urlpatterns = [
    path("templates/", Templates.as_view()),
    path("templates/built-in/", BuiltInTemplates.as_view()),
    path("templates/<int:pk>/", OneTemplate.as_view()),
    path("templates/<slug:key>/script/", Fill.as_view()),
]
