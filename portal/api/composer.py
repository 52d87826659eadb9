"""The API for composing a job: editing a script's directives, and copying an earlier job."""

import dataclasses
from typing import Any

from django.urls import path
from drf_spectacular.utils import extend_schema, extend_schema_serializer
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.access import caller
from portal.api.errors import validated
from portal.composer.copies import Copy
from portal.composer.draft import Draft
from portal.composer.preview import preview
from scheduling.config import cluster_config
from scheduling.core.errors import RequestError, did_you_mean, excerpt, printable
from scheduling.dialects import DIALECTS
from scheduling.dialects.job_fields import FIELDS
from scheduling.lifecycle import job_request

MAX_KEYS = 1000  # Far more than a job has fields, or a template has parameters.


def _text_dict(**options: Any) -> serializers.DictField:
    child = serializers.CharField(allow_blank=True, trim_whitespace=False)
    return serializers.DictField(child=child, **options)


class TextDictInput(serializers.DictField):
    """A dictionary of texts whose keys come from the user."""

    def run_child_validation(self, data: Any) -> Any:
        """Make the keys printable first, since an error quotes its key."""
        if len(data) > MAX_KEYS:
            raise serializers.ValidationError(f"Give {MAX_KEYS:,} keys at most.")
        return super().run_child_validation({printable(key): text for key, text in data.items()})


def text_dict_input(help_text: str) -> TextDictInput:
    """Return an optional field that maps names to texts."""
    child = serializers.CharField(allow_blank=True, trim_whitespace=False, max_length=4000)
    return TextDictInput(child=child, default=dict, help_text=help_text)


class EditSerializer(serializers.Serializer[None]):
    script = serializers.CharField(trim_whitespace=False)
    dialect = serializers.ChoiceField(list(DIALECTS), required=False, help_text="Translate to it.")
    changes = text_dict_input(
        f"To write as directives; an empty one is removed. Of: {', '.join(FIELDS)}."
    )

    def validate_changes(self, changes: dict[str, str]) -> dict[str, str]:
        if unknown := changes.keys() - FIELDS:
            name = unknown.pop()
            raise serializers.ValidationError(
                f"No field {excerpt(name)}{did_you_mean(name, FIELDS)}"
            )
        return changes


class ScriptSerializer(serializers.Serializer[None]):
    script = serializers.CharField()
    dialect = serializers.ChoiceField(list(DIALECTS))
    directives = _text_dict(help_text="What they ask for, as the composer's fields show it.")
    notes = serializers.ListField(child=serializers.CharField())


class ScriptErrorSerializer(serializers.Serializer[None]):
    line = serializers.IntegerField(allow_null=True)
    message = serializers.CharField()


@extend_schema_serializer(component_name="Prospects")
class PreviewSerializer(serializers.Serializer[None]):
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


class EditedSerializer(ScriptSerializer):
    refused = _text_dict(help_text="For each change that was not made, why.")
    problems = ScriptErrorSerializer(many=True)
    preview = PreviewSerializer(allow_null=True)


class CopiedSerializer(ScriptSerializer):
    workdir = serializers.CharField()
    arguments = serializers.CharField()


def script_data(draft: Draft) -> dict[str, Any]:
    """Return a draft in the shape of `ScriptSerializer`."""
    return {
        "script": draft.script,
        "dialect": draft.dialect.name,
        "directives": draft.shown(),
        "notes": draft.notes,
    }


class ComposeView(APIView):
    """Edits and previews a script without submitting it."""

    @extend_schema(request=EditSerializer, responses=EditedSerializer)
    def post(self, request: Request) -> Response:
        """Read a script's directives, change or translate them, and see what it would cost."""
        data = validated(EditSerializer(data=request.data))
        config = cluster_config.current()
        job_preview = None
        draft = Draft(data["script"], config)
        if "dialect" in data:
            draft.translate(data["dialect"])
        draft.change_from_text(data["changes"])
        if not (errors := draft.read().errors):
            try:
                submission = job_request.to_submission(job_request.JobRequest(draft.script), config)
                job_preview = dataclasses.asdict(preview(submission, caller(request), config))
            except RequestError as refusal:
                errors = [refusal]
        problems = [{"line": error.line, "message": printable(error.message)} for error in errors]
        extra = {"refused": draft.refused, "problems": problems, "preview": job_preview}
        return Response(script_data(draft) | extra)


class JobCopyView(APIView):
    """Opens an earlier job for copying."""

    @extend_schema(responses=CopiedSerializer)
    def get(self, request: Request, job_id: int) -> Response:
        """The script of a job of yours, with the options of its command line as directives."""
        copy = Copy(job_id, caller(request), cluster_config.current())
        extra = {"workdir": copy.workdir, "arguments": copy.arguments}
        return Response(script_data(copy.draft) | extra)


urlpatterns = [
    path("compose/", ComposeView.as_view()),
    path("compose/from/<int:job_id>/", JobCopyView.as_view()),
]
