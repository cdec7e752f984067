"""vLLM's OpenTelemetry spans, as the OTLP JSON that a collector's file exporter writes."""

from collections.abc import Iterator

from fleetfit.calibration.formats.document import Document, Fields
from fleetfit.calibration.formats.records import RequestRow, checked_row, output_length, prompt_length, run_of
from fleetfit.calibration.measurements import Measurement, RequestRun
from fleetfit.errors import InputError
from fleetfit.units import MS_PER_S, format_count

_SERVER_ATTRIBUTES = ("service.name", "service.instance.id", "host.name", "k8s.pod.name")
_ERROR_CODES = (2, "STATUS_CODE_ERROR")


def is_spans(document: Document) -> bool:
    return document.has("resourceSpans")


def read_spans(document: Document) -> list[Measurement]:
    """One run a server, as each had its own queue."""
    servers: dict[str, list[Fields]] = {}
    for server, span in _request_spans(document):
        servers.setdefault(server, []).append(span)
    if not servers:
        raise InputError(f"{document.path} has no span named llm_request. Start vLLM with --otlp-traces-endpoint.")
    return [
        _run(spans, f"{document.path}, server {server}" if len(servers) > 1 else document.path)
        for server, spans in servers.items()
    ]


def _request_spans(document: Document) -> Iterator[tuple[str, Fields]]:
    for export in document.records:
        for resource in export.sections("resourceSpans"):
            attributes = _attributes(resource.section("resource"))
            server = "/".join(attributes.text(name) for name in _SERVER_ATTRIBUTES if name in attributes)
            for scope in resource.sections("scopeSpans"):
                yield from ((server, span) for span in scope.sections("spans") if span.get("name") == "llm_request")


def _run(spans: list[Fields], origin: str) -> RequestRun:
    # An exporter that retries sends a span again.
    distinct = {(span.text("spanId") or place, span.text("traceId")): span for place, span in enumerate(spans)}
    rows = [_row(span) for span in distinct.values() if span.section("status").get("code") not in _ERROR_CODES]
    notes = ["Spans are taken to cover every request: if they were sampled, the load is understated."]
    if repeats := len(spans) - len(distinct):
        notes.append(f"{format_count(repeats, 'repeated span')}: counted once.")
    tags = {"source": "vLLM spans", "engine": "vllm"}
    return run_of(rows, failed=len(distinct) - len(rows), settings={}, tags=tags, origin=origin, notes=notes)


def _row(span: Fields) -> RequestRow:
    attributes = _attributes(span)
    row = RequestRow(
        span.integer("startTimeUnixNano"),
        prompt_length(attributes, "gen_ai.usage.prompt_tokens"),
        output_length(attributes, "gen_ai.usage.completion_tokens"),
        attributes.number("gen_ai.latency.time_to_first_token") * MS_PER_S,
        attributes.number("gen_ai.latency.e2e") * MS_PER_S,
    )
    return checked_row(row, attributes, "gen_ai.latency.e2e")


def _attributes(owner: Fields) -> Fields:
    # Each value is wrapped in an object that names its type.
    values = {
        attribute.text("key"): next(iter(attribute.section("value").values.values()), None)
        for attribute in owner.sections("attributes")
    }
    return Fields(owner.place, values, f"{owner.prefix}attributes.")
