"""Runs the commands, Python and TOML of each page in order, in a folder of stand-ins for the files that they name.

- Synthetic traffic is cut to one batch of 300 requests or fewer, unless the command looks at a stretch of time.
- Headroom is followed to four times the load only.
- Saved metrics stand in for Prometheus, a mock on loopback for `--url`, and this process for a Dask cluster.
- A Python block is a script of its own. One that starts with `# NAME.py` is also saved under that name.
- The tutorial gets no stand-ins and no cuts.
"""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from calibration.mock_server import serving
from docs_stand_ins import write_stand_ins
from paths import ROOT

from fleetfit.cli.commands import COMMANDS
from fleetfit.cli.parser import parse

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COUNT = 300
PIECE = re.compile(r"^```(python|toml)\n((?s:.*?))^```|^ *(?:\w+=\S+ )*fleetfit ([a-z]+\b.*|--.*)", re.MULTILINE)
# The mock is not the hardware that a page names, and answers in real time.
STAND_INS = {
    r"http://prometheus:9090( --since 7d)?": "metrics.json",
    r" --cluster \S+": "",
    r"^calibrate --url http://HOST:8000 .* -o": "calibrate --url MOCK --budget-requests 30 -o",
    r"--url http://HOST:8000": "--url MOCK --count 3 --time-scale 100",
}
# By a mark of its kind: the name that a TOML block is saved under, and a command that reads it if its page has none.
TOML_KINDS = {
    "[regions.": ("regions.toml", None),
    "[[offers]]": ("prices.toml", None),
    "memory_gib": ("gpu.toml", "replay --model llama-3.1-8b --gpu gpu.toml"),
    "": ("scenario.toml", "replay -c scenario.toml"),
}


def pieces(page):
    text = page.read_text("utf-8").replace("\\\n", "")
    return [(language or "command", block or command) for language, block, command in PIECE.findall(text)]


def words_of(command):
    """As a shell would pass them, up to a pipe or a redirection."""
    words = []
    for word in shlex.split(command, comments=True):
        if word in ("|", ">"):
            break
        words += ("*" in word and sorted(map(str, Path().glob(word)))) or [word]
    return words


def cut(words):
    """Make a command quick: a plan for a model tries one GPU type, and generated traffic is short."""
    if {"plan", "--plan"} & {*words} and "--model" in words and not {"--gpu", "--prices"} & {*words}:
        words = [*words, "--gpu", "h100"]
    if words[0] not in ("plan", "replay", "sweep", "compare") or "--perfetto-window" in words or parse(words).source:
        return words
    if "--count" in words:
        place = words.index("--count") + 1
        return [*words[:place], str(min(COUNT, int(words[place]))), *words[place + 1 :], "--one-off"]
    return [*words, "--count", str(COUNT), "--one-off"]


def run_command(cli, command, *, whole):
    for pattern, stand_in in STAND_INS.items():
        command = re.sub(pattern, stand_in, command)
    assert "://" not in command, "Give this server a stand-in."
    words = words_of(command)
    if "MOCK" in words:
        with serving() as server:
            server.context_tokens = 2_000
            server.models[0]["max_model_len"] = 160 if words[0] == "calibrate" else 2_000
            ran = cli([server.url if word == "MOCK" else word for word in words])
        assert server.bodies, ran.err
    else:
        ran = cli(words if whole else cut(words))
    assert ran.status in ((0,) if whole else (0, 1)), f"fleetfit {command}\n{ran.err}"


def run_python(block):
    assert "://" not in block, "Give this server a stand-in."
    named = re.match(r"# (\w+\.py)\n", block)
    script = Path(named[1] if named else "block.py")
    script.write_text(block, "utf-8")
    ran = subprocess.run([sys.executable, script], capture_output=True, encoding="utf-8")
    assert ran.returncode == 0 and "Traceback" not in ran.stderr, f"{block}\n{ran.stderr}"


def toml_kind(block):
    return next(kind for mark, kind in TOML_KINDS.items() if mark in block)


@pytest.mark.parametrize("page", [page for page in PAGES if pieces(page)], ids=lambda page: page.name)
@patch.dict(os.environ)  # --jobs sets a variable.
def test_a_page_runs(page, cli, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    whole = page.name == "tutorial.md"
    if not whole:
        write_stand_ins(tmp_path)
        request.getfixturevalue("short_headroom")
    # A page may show a file after the command that reads it, or leave it to another page.
    for source in [page] if whole else [*PAGES, page]:
        for block in (text for kind, text in pieces(source) if kind == "toml"):
            Path(toml_kind(block)[0]).write_text(block, "utf-8")
    for kind, text in pieces(page):
        if kind == "python":
            run_python(text)
        elif kind == "command":
            run_command(cli, text, whole=whole)
        else:
            name, command = toml_kind(text)
            Path(name).write_text(text, "utf-8")
            if command:
                run_command(cli, command, whole=whole)


def test_the_readme_shows_lines_that_plan_prints(cli, monkeypatch):
    def shapes(text):
        """Return the lines without their figures and units of time, which follow the cost model's constants."""
        return [" ".join(re.sub(r"\d[\d,.]*( m?s\b)?", "N", line).split()) for line in text.splitlines()]

    monkeypatch.setenv("COLUMNS", "200")
    shown = shapes(re.search(r"```text\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)[1])
    printed = shapes(cli("plan --no-savings --jobs 1").out)
    assert len(shown) > 5 and [line for line in printed if line in shown] == shown


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_settings_page_is_current():
    writer = runpy.run_path(str(ROOT / "docs" / "write_settings.py"))
    assert writer["PAGE"].read_text("utf-8") == writer["page"](), "Rewrite it with `make generated`."


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_two_screens_and_the_rest_is_one_flag_away(command, capsys, monkeypatch):
    def shown(flag):
        with pytest.raises(SystemExit):
            parse([command, flag])
        return capsys.readouterr().out

    monkeypatch.setenv("COLUMNS", "80")
    short, whole = shown("--help"), shown("--help-all")
    assert short.count("\n") <= 60 and "--help-all" in short
    example = re.search(r"^  fleetfit (.*)", short, re.MULTILINE)[1]
    assert parse(shlex.split(example)).command == command
    assert "--time-zone" in whole and "--time-zone" not in short
    assert set(re.findall(r"^  (--[\w-]+)", short, re.MULTILINE)) < set(re.findall(r"--[\w-]+", whole))
