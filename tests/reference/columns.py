"""A result in the shape of the engine's log, for comparing the two."""

REQUEST_COLUMNS = ("input_row", "status", "reason", "attempts", "arrival_ns")
# Those of the last attempt, and what a request that was not served has in their place.
ATTEMPT_COLUMNS = {
    "replica": -1,
    "started_ns": -1,
    "first_token_ns": -1,
    "end_ns": -1,
    "generated_tokens": 0,
    "preemptions": 0,
    "max_gap_ns": 0,
    "cached_tokens": 0,
}
COLUMNS = (*REQUEST_COLUMNS, *ATTEMPT_COLUMNS)
POOL_TOTALS = ("busy_ns", "paid_ns", "swapped_out_tokens", "swapped_in_tokens")


def as_columns(result):
    columns = {name: [getattr(request, name) for request in result.requests] for name in REQUEST_COLUMNS}
    for name, blank in ATTEMPT_COLUMNS.items():
        columns[name] = [getattr(request.attempt, name) if request.served else blank for request in result.requests]
    return columns | {name: list(getattr(result, name)) for name in POOL_TOTALS}
