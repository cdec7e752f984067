"""Python may give a trace or a policy as an object. A scenario holds only text, and so a name that stands for it.

Such names are `<data frame 1>` and `<Sarathi tpot_s=0.05>`. The name of a trace of files is their paths.
"""

import copy
import inspect
import os
import pickle
import re
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from itertools import count
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

from fleetfit.errors import InputError
from fleetfit.files import PATH_SEPARATOR, FilePath
from fleetfit.scenario.parsing import is_policy_object


class Frame(Protocol):
    """A data frame of Polars or pandas."""

    @property
    def columns(self) -> Any: ...


TraceSource = FilePath | Sequence[FilePath] | Frame

_FRAME_PREFIX = "<data frame "
# A scenario holds only a frame's name, so that no result keeps the prompts of a log alive.
_frames: WeakValueDictionary[str, Any] = WeakValueDictionary()
_frame_numbers = count(1)


def trace_name(source: object) -> str:
    """Returns the text that stands for this trace in a scenario."""
    if _is_frame(source):
        name = next((name for name, frame in _frames.items() if frame is source), None)
        name = name or f"{_FRAME_PREFIX}{next(_frame_numbers)}>"
        _frames[name] = source
        return name
    paths: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError(
            f"a trace is a path, a list of paths, or a Polars or pandas frame; not this {type(source).__name__}."
        )
    names = [os.fsdecode(path) for path in paths]
    if not (names and all(names)):
        raise InputError("the path is empty. Give a file, a folder, or - for standard input.")
    # A trace's name is printed and stored, so it must hold no secret.
    if any(is_url(name) and re.search("[@?#]", name) for name in names):
        raise InputError(
            "give Prometheus's address alone, with no password or query, as in http://prometheus:9090. Choose with "
            "--since and --filter, and put a credential in FLEETFIT_PROMETHEUS_AUTH."
        )
    return PATH_SEPARATOR.join(names)


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def named_frame(name: str) -> Any:
    """Returns the frame that `trace_name` gave this name, or None if the name is a path."""
    frame = _frames.get(name)
    if frame is None and name.startswith(_FRAME_PREFIX):
        raise InputError(f"{name} was a frame that no longer exists. Give the frame again, or save it as a file.")
    return frame


def is_at_hand(source: object) -> bool:
    """Whether there is something to read: a frame, standard input, or paths that exist."""
    if isinstance(source, list | tuple):
        return all(map(is_at_hand, source))
    return source is not None and (
        not isinstance(source, str | os.PathLike) or source == "-" or is_url(str(source)) or os.path.lexists(source)
    )


def _is_frame(source: object) -> bool:
    """Goes by the names of its classes, so that neither library has to be imported."""
    return any(
        kind.__name__ in ("DataFrame", "LazyFrame") and kind.__module__.partition(".")[0] in ("polars", "pandas")
        for kind in type(source).__mro__
    )


_MAX_NAMED_ATTRIBUTES = 4
# By its name, each class, or each instance's copy with the pickle that tells it from other instances.
_policies: dict[str, tuple[Any, bytes]] = {}
# On a worker, these are the policies that came with its task.
_ENCLOSED: ContextVar[dict[str, Any] | None] = ContextVar("policies", default=None)


class PackedPolicies(NamedTuple):
    sender: str
    pickles: dict[str, bytes]

    def unpack(self) -> None:
        """Unpickling a class where it was defined would cut its methods off from their globals, so it is not done."""
        if self.pickles and self.sender != _process_name(os.getpid()):
            _ENCLOSED.set({name: pickle.loads(data) for name, data in self.pickles.items()})


def policy_name(policy: object) -> object:
    """Returns the text that stands for a class, or for an instance as it is now. Any other value is left as it is."""
    is_class = isinstance(policy, type)
    if inspect.isroutine(policy):
        raise InputError("a function is not a policy. Give a class or an instance, as docs/python.md shows.")
    if isinstance(policy, str | os.PathLike) or (not is_class and type(policy).__module__ == "builtins"):
        return policy
    state = b"" if is_class else _pickled(policy)
    for name, (known, known_state) in _policies.items():
        if known is policy or (type(known) is type(policy) and not is_class and known_state == state):
            return name
    attributes = {} if is_class else getattr(policy, "__dict__", {})
    numbers = [
        f"{key}={value}" for key, value in attributes.items() if isinstance(value, int | float) and key[0] != "_"
    ]
    stem = " ".join([class_of(policy).__name__, *numbers[:_MAX_NAMED_ATTRIBUTES]])
    names = (f"<{stem} #{number}>" if number > 1 else f"<{stem}>" for number in count(1))
    name = next(name for name in names if name not in _policies)
    _policies[name] = policy if is_class else copy.deepcopy(policy), state
    return name


def named_policy(name: str) -> Any:
    """Returns the class or the instance that `policy_name` gave this name."""
    if enclosed := _ENCLOSED.get():
        return enclosed[name]
    if name not in _policies:
        raise InputError(f"{name} was an object in another program. Give it again, or save it as FILE.py:CLASS.")
    return _policies[name][0]


def class_of(policy: object) -> type:
    return policy if isinstance(policy, type) else type(policy)


def pack_policies(names: set[str]) -> PackedPolicies:
    """Packs those of these policies that are objects, for a worker."""
    pickles = {name: _pickled(named_policy(name)) for name in names if is_policy_object(name)}
    return PackedPolicies(_process_name(os.getpid()), pickles)


def _pickled(policy: object) -> bytes:
    """The class goes with its code, as a worker may not find its module, or may find it edited."""
    import cloudpickle

    module = sys.modules.get(class_of(policy).__module__)
    is_ours = module is None or module.__name__ in ("fleetfit.schedulers", *cloudpickle.list_registry_pickle_by_value())
    if not is_ours:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(policy))
    except (pickle.PickleError, TypeError, ValueError, RuntimeError) as error:
        remedy = "" if isinstance(policy, type) else ", and give the class"
        raise InputError(
            f"{class_of(policy).__name__} cannot be copied: {error}. Make that value in __init__{remedy}."
        ) from None
    finally:
        if not is_ours:
            cloudpickle.unregister_pickle_by_value(module)


@cache
def _process_name(pid: int) -> str:
    return f"{pid} {os.urandom(8).hex()}"
