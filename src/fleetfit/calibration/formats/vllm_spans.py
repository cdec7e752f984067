"""Reads vLLM's OpenTelemetry spans, in the OTLP JSON that a collector's file exporter writes."""

from collections import defaultdict
from typing import Any

from msgspec import Struct, field

from fleetfit.calibration.formats.document import Document
from fleetfit.calibration.formats.record import ClockNs, Number, Record
from fleetfit.calibration.measurements import PromptTokens, RequestRow, RequestRun, Tokens, run_of
from fleetfit.errors import InputError
from fleetfit.units import MS_PER_S, format_count

_SERVER_ATTRIBUTES = ("service.name", "service.instance.id", "host.name", "k8s.pod.name")
_ERROR_CODES = (2, "STATUS_CODE_ERROR")


class _Attribute(Struct, frozen=True):
    key: str = ""
    # The value is wrapped in an object that names its type, as in {"intValue": "50"}.
    value: dict[str, Any] = field(default_factory=dict)


class _Resource(Struct, frozen=True, rename="camel"):
    attributes: tuple[_Attribute, ...] = ()

    def record(self, place: str) -> Record:
        values = {attribute.key: next(iter(attribute.value.values()), None) for attribute in self.attributes}
        return Record(place, values, "attribute ")


class _Span(_Resource, frozen=True):
    name: str = ""
    trace_id: str = ""
    span_id: str = ""
    start_time_unix_nano: ClockNs | None = None
    status: dict[str, Any] = field(default_factory=dict)


class _ScopeSpans(Struct):
    spans: tuple[_Span, ...] = ()


class _ResourceSpans(Struct, rename="camel"):
    resource: _Resource = _Resource()
    scope_spans: tuple[_ScopeSpans, ...] = ()


class _Export(Struct, rename="camel"):
    resource_spans: tuple[_ResourceSpans, ...] = ()


class _Request(Struct):
    """The attributes of a span named llm_request."""

    prompt_tokens: PromptTokens = field(name="gen_ai.usage.prompt_tokens")
    output_tokens: Tokens = field(name="gen_ai.usage.completion_tokens")
    ttft_s: Number = field(name="gen_ai.latency.time_to_first_token")
    e2e_s: Number = field(name="gen_ai.latency.e2e")


def is_spans(document: Document) -> bool:
    return document.has("resourceSpans")


def read_spans(document: Document) -> list[RequestRun]:
    """Return one run per server, since each had its own queue."""
    servers: dict[str, list[tuple[Record, _Span]]] = defaultdict(list)
    for record in document.records:
        for group in record.parse(_Export).resource_spans:
            resource = group.resource.record(record.place)
            server = "/".join(resource.text(name) for name in _SERVER_ATTRIBUTES if name in resource)
            for span in (span for scope in group.scope_spans for span in scope.spans if span.name == "llm_request"):
                servers[server].append((record, span))
    if not servers:
        raise InputError(f"{document.path} has no span named llm_request. Start vLLM with --otlp-traces-endpoint.")
    return [
        _run(f"{document.path}, server {server}" if len(servers) > 1 else document.path, spans)
        for server, spans in servers.items()
    ]


def _run(origin: str, spans: list[tuple[Record, _Span]]) -> RequestRun:
    # An exporter that retries sends a span again.
    distinct = {(span.span_id or index, span.trace_id): (record, span) for index, (record, span) in enumerate(spans)}
    rows = [_row(record, span) for record, span in distinct.values() if span.status.get("code") not in _ERROR_CODES]
    notes = ["Spans are taken to cover every request: if they were sampled, the load is understated."]
    if repeats := len(spans) - len(distinct):
        notes.append(f"{format_count(repeats, 'repeated span')}: counted once.")
    tags = {"source": "vLLM spans", "engine": "vllm"}
    return run_of(origin, rows, failed=len(distinct) - len(rows), tags=tags, notes=notes)


def _row(export: Record, span: _Span) -> RequestRow:
    attributes = span.record(f"{export.place}, span {span.span_id[:32]!r}")
    request = attributes.parse(_Request)
    start_ns = int(export.required("startTimeUnixNano", span.start_time_unix_nano))
    lengths = request.prompt_tokens, request.output_tokens
    row = RequestRow(start_ns, *lengths, request.ttft_s * MS_PER_S, request.e2e_s * MS_PER_S)
    return row.checked(attributes.at("gen_ai.latency.e2e"))
