"""The two renderers show the same blocks. These tests read the page as text, and need no browser."""

import html
import re

import pytest

from fleetfit.report import ui
from fleetfit.report.html import page
from fleetfit.report.phrases import percent_cell
from fleetfit.report.terminal import show

MARKUP = "<i>[red]{figure}$title&amp;"
GPU = "--model llama-3.1-8b --gpu h100 --tp 1 --one-off --count 200"


def words_of(markup):
    main = markup.partition("<main>")[2].partition("</main>")[0]
    return html.unescape(re.sub("<script.*?</script>|<[^>]*>", " ", main, flags=re.DOTALL))


@pytest.fixture
def both(capsys):
    """Gives what the terminal prints for some blocks, and the words of their page."""

    def render(*blocks):
        show(blocks)
        markup = page("Test", [ui.Headline("Title"), *blocks], ui.Section("End", "End", []))
        return capsys.readouterr().out, " ".join(words_of(markup).split())

    return render


@pytest.mark.parametrize(
    "block",
    [
        *(kind(MARKUP) for kind in (ui.Line, ui.Lead, ui.Context, ui.Alert, ui.Note)),
        ui.Line((ui.Span(MARKUP, "bad", strong=True), ".")),
        ui.Line(ui.Badge("pass", MARKUP)),
        ui.Assumptions([MARKUP]),
        ui.Fact(MARKUP, "1", "2"),
        ui.Fact("Label", MARKUP, "2"),
        ui.Fact("Label", "1", MARKUP),
        ui.Command("Start", MARKUP),
        ui.Table([ui.Span(MARKUP)], [["cell"]]),
        ui.Section("Name", "Title", [ui.Folded([ui.Card(ui.Table(["a", "b"], [["cell", MARKUP]]))], summary="More")]),
    ],
    ids=lambda block: type(block).__name__,
)
def test_a_block_shows_in_both_and_its_text_stays_text(both, block):
    printed, shown = both(block)
    assert printed.count(MARKUP) == shown.count(MARKUP) == 1


def test_control_characters_are_spelled_out(both):
    assert all("a\\x1b[2Jb" in text for text in both(ui.Line("a\x1b[2Jb")))


def test_the_terminal_never_runs_what_only_the_page_shows(capsys):
    runs = []

    def costly():
        runs.append("ran")
        yield ui.Line("costly")

    blocks = [ui.Headline("Title"), ui.PageOnly(costly())]
    show(blocks)
    assert (capsys.readouterr().out, runs) == ("Title\n", [])
    assert "costly" in words_of(page("Test", blocks, ui.Section("End", "End", [])))


def test_facts_are_a_line_in_the_terminal_and_tiles_on_the_page(both):
    cost = ui.Fact("Cost a month", "$730", "$1 an hour", line="{detail}, {figure} a month")
    printed, shown = both(ui.Facts([cost, ui.Fact("Requests", "5", "completed")], "; "))
    assert printed == "$1 an hour, $730 a month; Requests: 5 completed\n"
    assert "Cost a month $730 $1 an hour Requests 5 completed" in shown


def test_a_table_in_each_medium(both):
    header = [ui.left("name"), "unused", ui.Column("extra", page_only=True), ui.Term("p50", "median")]
    rows = [["a", "-", "x", "1"], ["long", "", "y", "22,000"], ["cut", "-", "z", "3"]]
    printed, shown = both(
        ui.Line("Before"), ui.Table(header, rows, terminal_rows=2, when_cut="There is more."), ui.Line("After")
    )
    assert printed == "Before\n\nname     p50\na          1\nlong  22,000\nThere is more.\n\nAfter\n"
    assert "Name Extra Median a x 1 long y 22,000 cut z 3" in shown


@pytest.mark.parametrize(
    "command",
    [
        f"plan {GPU} --rate 90 --layout colocated --spare 1 --slo ttft.p99<=1s --slo tpot.p99<=20ms",
        f"replay {GPU} --rate 20 --prefill 1 --decode 2 --turns 2 --slo ttft.p99<=1s --slo tpot.p99<=20ms",
        "replay --example weighted-tenants --duration 5s",
        f"compare {GPU} --rate 20 --scheduler fcfs,mlfq",
    ],
)
def test_every_number_in_the_terminal_is_on_the_page(cli, tmp_path, command):
    def numbers(text):
        return set(re.findall(r"(?<![\w.])\d+(?:[,.]\d+)*", text))

    printed = numbers(cli(command, "--jobs 1 --html", tmp_path / "page.html").out)
    assert len(printed) > 15
    assert printed - numbers(words_of((tmp_path / "page.html").read_text("utf-8"))) == set()


def test_a_share_in_a_table_is_never_rounded_to_none_or_all():
    cells = [percent_cell(share) for share in (0, 0.0004, 0.5, 0.9996, 1)]
    assert cells == ["0.0%", "<0.1%", "50.0%", ">99.9%", "100.0%"]
