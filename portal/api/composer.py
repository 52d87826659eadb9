"""Composing a job: its script and fields in step, and the copy of an earlier one."""

import dataclasses
from typing import Any

from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.access import caller
from portal.api.errors import checked
from portal.composer.copies import Copy
from portal.composer.draft import Draft
from portal.composer.preview import preview
from scheduling.config import cluster_config
from scheduling.core.errors import RequestError, excerpt, printable, suggestion
from scheduling.dialects import DIALECTS
from scheduling.dialects.job_fields import FIELDS
from scheduling.lifecycle import job_request


def texts(**options: Any) -> serializers.DictField:
    child = serializers.CharField(allow_blank=True, trim_whitespace=False)
    return serializers.DictField(child=child, **options)


class TextsIn(serializers.DictField):
    def run_child_validation(self, data: Any) -> Any:
        """An error quotes its key, which must therefore be fit to send."""
        return super().run_child_validation({printable(k): v for k, v in data.items()})


def texts_in(help_text: str) -> TextsIn:
    child = serializers.CharField(allow_blank=True, trim_whitespace=False, max_length=4000)
    return TextsIn(child=child, default=dict, help_text=help_text)


class Edit(serializers.Serializer[None]):
    script = serializers.CharField(trim_whitespace=False)
    dialect = serializers.ChoiceField(list(DIALECTS), required=False, help_text="Translate to it.")
    changes = texts_in(f"To write as directives; an empty one is removed. Of: {', '.join(FIELDS)}.")

    def validate_changes(self, changes: dict[str, str]) -> dict[str, str]:
        for name in changes.keys() - FIELDS:
            raise serializers.ValidationError(f"No field {excerpt(name)}{suggestion(name, FIELDS)}")
        return changes


class Script(serializers.Serializer[None]):
    script = serializers.CharField()
    dialect = serializers.ChoiceField(list(DIALECTS))
    directives = texts(help_text="What they ask for, as the composer's fields show it.")
    notes = serializers.ListField(child=serializers.CharField())


class ScriptError(serializers.Serializer[None]):
    line = serializers.IntegerField(allow_null=True)
    message = serializers.CharField()


class Prospects(serializers.Serializer[None]):
    queue = serializers.CharField()
    project = serializers.CharField()
    ncpus = serializers.IntegerField(help_text="At most, as are its memory and GPUs.")
    size_may_be_less = serializers.BooleanField()
    mem_bytes = serializers.IntegerField()
    ngpus = serializers.IntegerField()
    walltime_seconds = serializers.IntegerField(allow_null=True)
    task_count = serializers.IntegerField()
    core_hours = serializers.FloatField(allow_null=True, help_text="At most.")
    gpu_hours = serializers.FloatField(allow_null=True)
    core_hours_left = serializers.FloatField(allow_null=True)
    gpu_hours_left = serializers.FloatField(allow_null=True)
    expected_start = serializers.DateTimeField(allow_null=True)
    never_starts = serializers.BooleanField()
    reason = serializers.CharField()
    advice = serializers.CharField()
    warnings = serializers.ListField(child=serializers.CharField())


class Edited(Script):
    refused = texts(help_text="For each change that was not made, why.")
    problems = ScriptError(many=True)
    preview = Prospects(allow_null=True)


class Copied(Script):
    workdir = serializers.CharField()
    arguments = serializers.CharField()


def script_of(draft: Draft) -> dict[str, Any]:
    return {
        "script": draft.script,
        "dialect": draft.dialect.name,
        "directives": draft.shown(),
        "notes": draft.notes,
    }


class Compose(APIView):
    @extend_schema(request=Edit, responses=Edited)
    def post(self, request: Request) -> Response:
        """Read a script's directives, change or translate them, and see what it would cost."""
        wish = checked(Edit(data=request.data))
        config = cluster_config.current()
        found = None
        draft = Draft(wish["script"], config)
        if "dialect" in wish:
            draft.translate(wish["dialect"])
        draft.change_from_text(wish["changes"])
        if not (errors := draft.read().errors):
            try:
                submission = job_request.read(job_request.JobRequest(draft.script), config)
                found = dataclasses.asdict(preview(submission, caller(request), config))
            except RequestError as refusal:
                errors = [refusal]
        problems = [{"line": error.line, "message": printable(error.message)} for error in errors]
        rest = {"refused": draft.refused, "problems": problems, "preview": found}
        return Response(script_of(draft) | rest)


class JobCopy(APIView):
    @extend_schema(responses=Copied)
    def get(self, request: Request, job_id: int) -> Response:
        """The script of a job of yours, with the options of its command line as directives."""
        copy = Copy(job_id, caller(request), cluster_config.current())
        rest = {"workdir": copy.workdir, "arguments": copy.arguments}
        return Response(script_of(copy.draft) | rest)


urlpatterns = [
    path("compose/", Compose.as_view()),
    path("compose/from/<int:job_id>/", JobCopy.as_view()),
]
