"""A user's TOML file, whether of a scenario, prices or regions. Its errors name the line at fault."""

import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fleetfit.errors import InputError, unknown_name, unreadable_format
from fleetfit.limits import MAX_SCENARIO_BYTES
from fleetfit.scenario.settings import FORMAT
from fleetfit.text import decode_text
from fleetfit.units import format_binary_size

# This undoes what a word processor or a web page makes of spaces and quotes.
_TYPOGRAPHY = str.maketrans("\u00a0\u202f\u201c\u201d\u201e\u2018\u2019", '  """\'\'')
_TOML_REMEDY = "Put text in quotes, and a Windows path in single ones; write numbers as in 1250.5."
_TABLE_HEADER = re.compile(r"\s*(\[\[?)([^\]]+)\]")


class TomlFile:
    """`tables` holds all of the file but its `format`, which is checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as handle:
                content = handle.read(MAX_SCENARIO_BYTES + 1)
            if len(content) > MAX_SCENARIO_BYTES:
                raise OSError(0, f"it has over {format_binary_size(MAX_SCENARIO_BYTES)}, the limit for such a file")
            self._text = re.sub(r"\r+\n?", "\n", decode_text(content))
            try:
                tables = tomllib.loads(self._text)
            except tomllib.TOMLDecodeError:
                tables = tomllib.loads(self._text.translate(_TYPOGRAPHY))
        except OSError as error:
            raise InputError(f"cannot read {path}: {str(error.strerror).lower()}. Check the path.") from None
        except UnicodeError:
            raise InputError(f"{path} is not text. Save it as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid TOML: {error}. {_TOML_REMEDY}") from None
        self.tables = {key.lower() if key.lower() in ("format", "replay") else key: tables[key] for key in tables}
        self.states_format = "format" in self.tables
        if (version := self.tables.pop("format", FORMAT)) not in (FORMAT, str(FORMAT)):
            raise unreadable_format(path, version, FORMAT)

    def error(self, key: str, problem: object) -> InputError:
        return InputError(f"{self.place(key)}: {problem}")

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        """Puts the place of this key before any InputError that is raised within."""
        try:
            yield
        except InputError as error:
            raise self.error(key, error) from None

    def check_fields(self, key: str, table: Iterable[str], known: Sequence[str]) -> None:
        for field in table:
            if field not in known:
                raise self.error(f"{key}.{field}", unknown_name("field", field, known))

    def place(self, key: str) -> str:
        """Returns the file, line and name of a dotted key. Tables of an array count from 1, as in `offers[2]`.

        tomllib keeps no positions, so this looks for the line that spells out most of the key.
        """
        table, items, found, longest = "", 0, "", 0
        for number, line in enumerate(self._text.splitlines(), start=1):
            bare = line.replace('"', "").replace("'", "")
            if header := _TABLE_HEADER.match(bare):
                items += header[1] == "[["
                name = table = header[2].strip() + (f"[{items}]" if header[1] == "[[" else "")
            else:
                name = f"{table}.{bare.partition('=')[0].strip()}".lstrip(".")
            if len(name) > longest and key.startswith(name) and key[len(name) :][:1] in ("", ".", "["):
                found, longest = f", line {number}", len(name)
        return f"{self.path}{found}, {key}"
