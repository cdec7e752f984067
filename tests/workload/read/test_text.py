"""Encodings and quotes, in files that are read in many blocks."""

import pytest

from fleetfit.errors import InputError
from workload.read.log_files import HEADER, S, rows, texts

# They take more bytes than the encoding is judged by.
MANY_ROWS = "0,1,1,a\n" * 40_000


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("fleetfit.workload.inputs.CHUNK_BYTES", 64)


@pytest.mark.parametrize(("encoding", "shown"), [("utf-8", "CSV"), ("cp1252", "CSV, Windows-1252")])
def test_one_accent_late_in_a_file_shows_its_encoding(read, encoding, shown):
    trace = read(f"{HEADER},tenant\n{MANY_ROWS}1,1,1,Büro".encode(encoding))
    assert (trace.labels["tenant"].names, trace.reading.formats) == (("a", "Büro"), (shown,))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
def test_no_character_is_cut_where_the_encoding_is_judged(read, encoding, shift):
    name = "\U0001f511\u79d8" * 50
    content = f"{HEADER},tenant{' ' * shift}\n" + f"0,1,1,{name}\n" * 1_000
    assert read(content.encode(encoding)).labels["tenant"].names == (name,)


@pytest.mark.parametrize("between", ["", MANY_ROWS], ids=["near", "far"])
def test_mixed_encodings_are_refused_by_their_line(read, between):
    content = f"{HEADER},tenant\n0,1,1,Büro\n{between}".encode() + "1,1,1,Büro\n".encode("cp1252")
    line = 3 + between.count("\n")
    with pytest.raises(InputError, match=f"log, line {line}: the text is not valid utf-8.*--encoding"):
        read(content)
    assert len(read(content, encoding="latin-1")) == line - 1


def test_another_encoding_is_read_when_it_is_stated(read):
    content = f"{HEADER},tenant\n0,1,1,\u3001\u55b6\u696d\n".encode("shift_jis")
    with pytest.raises(InputError, match=r"line 2: .*--encoding"):
        read(content)
    assert texts(read(content, encoding="shift_jis"), "tenant") == ["\u3001\u55b6\u696d"]


@pytest.mark.parametrize("tenant", ["a", "Büro"])
def test_utf16_without_its_mark_needs_its_encoding_stated(read, tenant):
    content = f"{HEADER},tenant\n0,1,1,{tenant}\n".encode("utf-16-le")
    with pytest.raises(InputError, match="--encoding utf-16-le"):
        read(content)
    assert texts(read(content, encoding="utf-16-le"), "tenant") == [tenant]


@pytest.mark.parametrize("separator", ",\t")
def test_a_quote_within_an_unquoted_cell_is_text(read, small_blocks, separator):
    lines = [f"{HEADER},prompt", *(f"{row},{row + 1},2," + ('a 5" disk' if row % 7 == 3 else "b") for row in range(40))]
    trace = read("\n".join(lines).replace(",", separator))
    assert rows(trace) == [(row * S, row + 1, 2) for row in range(40)]


def test_a_lone_quote_in_a_file_longer_than_any_row_is_refused(read, small_blocks, monkeypatch):
    monkeypatch.setattr("fleetfit.workload.read.csv_table.MAX_LINE_BYTES", 1_000)
    with pytest.raises(InputError, match=r"line 3: the row is over .* close every quote"):
        read(f'{HEADER},prompt\n0,1,1,a\n1,1,1,a 5" disk\n' + "2,1,1,b\n" * 200)


def test_a_bad_row_keeps_its_line_after_cells_that_span_blocks(read, small_blocks):
    content = f"{HEADER},prompt\n" + ('0,1,1,"' + "word\n" * 30 + '"\n') * 3 + "1,x,1,a\n"
    with pytest.raises(InputError, match="line 95, column prompt_tokens"):
        read(content)
