"""The containers of rows, told apart by their first bytes. A new one is a module and a line of `open_table`."""

from fleetfit.workload.reading.inputs import Input
from fleetfit.workload.reading.table import EmptyFileError, Table, Wanted
from fleetfit.workload.reading.text_blocks import Text

_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def open_table(source: Input, wanted: Wanted) -> Table:
    start = source.start()
    if start.startswith(b"PAR1"):
        from fleetfit.workload.reading.containers.frames import open_parquet

        return open_parquet(source)
    if start.startswith(_WORKBOOK_MARKS):
        from fleetfit.workload.reading.containers.workbook import open_workbook

        return open_workbook(source, wanted)
    text = Text(source, wanted.settings.encoding)
    head = text.head()
    if not head:
        raise EmptyFileError(f"{source.name} is empty. Give a file with a header and at least one row.")
    if _is_json(head):
        from fleetfit.workload.reading.containers.json_table import JsonTable

        return JsonTable(text, head)
    from fleetfit.workload.reading.containers.delimited import DelimitedTable

    return DelimitedTable(text, wanted)


def _is_json(head: bytes) -> bool:
    if head.startswith(b"["):
        # Not a title in brackets.
        return head[1:].lstrip()[:1] in (b"", *(bytes([char]) for char in b'{["]0123456789'))
    # A log that was cut may start within a line.
    lines = head.split(b"\n", 2)
    return head.startswith(b"{") or (len(lines) > 1 and lines[1].startswith(b'{"') and lines[1].rstrip().endswith(b"}"))
