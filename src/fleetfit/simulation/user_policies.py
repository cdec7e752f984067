"""Loads a user's scheduler, router or admission policy, checks it, and stands between it and the engine."""

import ast
import copy
import inspect
import math
import reprlib
import struct
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Integral, Real
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Literal

from fleetfit.engine import UNLIMITED, FleetSpec
from fleetfit.engine.gateway import BacklogFacts
from fleetfit.engine.request import Request, RequestFacts
from fleetfit.engine.routers import ReplicaFacts
from fleetfit.engine.user_scheduler import UserScheduler
from fleetfit.errors import InputError, unknown_name
from fleetfit.policy import BacklogView, ReplicaView, RequestView
from fleetfit.scenario.objects import class_of, named_policy
from fleetfit.scenario.parsing import EXAMPLE_SCHEDULERS, is_policy_object, split_user_policy
from fleetfit.simulation.step import BrokenRuleError, ClassLimits, LiveRequest, Step, check_step
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import NS_PER_S
from fleetfit.workload import Trace

Method = Literal["rank", "pick", "admit"]
_FLAG_OF_METHOD = {"schedule": "--scheduler", "rank": "--scheduler", "pick": "--router", "admit": "--admission"}
_EXAMPLES = Path(__file__).parents[1] / "schedulers.py"
_HOOKS = ("schedule", "rank", "quantum", "demote", "pick", "admit")
# In traffic that lacks one of these labels, its fields are the same for every request.
_FIELDS_OF_LABEL = {"session": ("session", "attained_s"), "tenant": ("tenant",), "class": ("class_name",)}


@dataclass(frozen=True, kw_only=True)
class UserPolicy:
    """Holds the policy's source, so that it hashes, pickles, and stays the same if the file is edited meanwhile."""

    # For a class or an instance that a program gave, the path is its name, and there is no source.
    path: str
    source: bytes = b""
    class_name: str
    class_names: tuple[str, ...]
    tenant_names: tuple[str, ...]
    class_limits: tuple[ClassLimits, ...] = ()

    @property
    def given(self) -> Any:
        """The class, or the instance of which each user gets a copy."""
        if is_policy_object(self.path):
            return named_policy(self.path)
        return getattr(_module(self.path, self.source), self.class_name)

    @property
    def forms_batch(self) -> bool:
        return hasattr(self.given, "schedule")

    def __call__(self) -> "_Adapter":
        return _Adapter(self)


def load_user_policy(text: str, method: Method, traffic: Traffic) -> UserPolicy:
    """Finds a policy by its text in a scenario, and checks that it has the method which its flag calls for."""
    path, source, class_name = (
        (text, b"", class_of(named_policy(text)).__name__) if is_policy_object(text) else _read(text)
    )
    classes, tenants = traffic.names("class"), traffic.names("tenant")
    policy = UserPolicy(path=path, source=source, class_name=class_name, class_names=classes, tenant_names=tenants)
    given, wanted = policy.given, ("rank", "schedule") if method == "rank" else (method,)
    if not any(callable(getattr(given, name, None)) for name in wanted):
        raise InputError(f"{path}: {class_name} has no method {' or '.join(wanted)}. Add one, as docs/python.md shows.")
    if hasattr(given, "schedule") and hasattr(given, "quantum"):
        raise InputError(f"{path}: {class_name} has both schedule and quantum. Remove quantum, and call step.pause.")
    # An instance's other methods may have served to prepare it.
    if isinstance(given, type):
        _check_hooks(given, path, source)
    return policy


def _read(text: str) -> tuple[str, bytes, str]:
    """Returns the path, the source and the class's name, for `FILE.py:CLASS` or for an example's name."""
    path, class_name = (
        (str(_EXAMPLES), EXAMPLE_SCHEDULERS[text]) if text in EXAMPLE_SCHEDULERS else split_user_policy(text)
    )
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the policy {path}: {error.strerror}. Check the path.") from None
    classes = {name: value for name, value in vars(_module(path, source)).items() if isinstance(value, type)}
    if class_name not in classes:
        raise InputError(f"{path}: {unknown_name('class', class_name, classes)}")
    return path, source, class_name


def user_policy_notes(spec: FleetSpec, trace: Trace) -> Iterator[str]:
    """Yields a note on each part of a user's policy that can do nothing in this run."""
    uses = [
        *((method, pool.user_scheduler) for pool in spec.pools for method in ("rank", "schedule")),
        *(("pick", pool.user_router) for pool in spec.pools),
        ("admit", spec.gateway.user_policy if spec.gateway else None),
    ]
    own = [(method, replace(policy, class_limits=())) for method, policy in uses if isinstance(policy, UserPolicy)]
    for policy in dict.fromkeys(policy for _, policy in own):
        kind = class_of(policy.given)
        named = _names_used_by(kind)
        if "oracle_output_tokens" in named:
            yield f"{policy.class_name} reads each request's true output length, which no real server knows."
        if kind is not policy.given and (idle := [name for _, name, _ in _idle_methods(kind, named)]):
            yield f"No run calls {', '.join(idle)} of {policy.class_name}. The hooks are {', '.join(_HOOKS)}."
        for method, flag in _FLAG_OF_METHOD.items():
            if hasattr(kind, method) and method not in named and (method, policy) not in own:
                yield f"{policy.class_name}.{method} is not called, as the class is not given as {flag}."
        for label, fields in _FIELDS_OF_LABEL.items():
            if label not in trace.labels and (read := [field for field in fields if field in named]):
                yield (
                    f"This traffic has no {label} labels, so request.{read[-1]}, which {policy.class_name} reads, is "
                    "the same for every request."
                    + " To favour those that have run least, use quantum and demote."
                    * ("attained_s" in read)
                )


def _names_used_by(kind: type) -> set[str]:
    """Returns the attributes and globals that are named in a class, its bases and their helper functions."""
    functions = [function for base in kind.__mro__ for function in _methods(base).values()]
    names: set[str] = set()
    for function in functions:
        codes = [function.__code__]
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            names.update(code.co_names)
            for helper in filter(inspect.isfunction, map(function.__globals__.get, code.co_names)):
                if helper.__module__ == function.__module__ and helper not in functions:
                    functions.append(helper)
    return names


def _methods(kind: type) -> dict[str, FunctionType]:
    functions = {name: getattr(value, "__func__", value) for name, value in vars(kind).items()}
    return {name: function for name, function in functions.items() if isinstance(function, FunctionType)}


@lru_cache(maxsize=16)
def _check_hooks(kind: type, path: str, source: bytes) -> None:
    """Refuses a public method that nothing calls. It was meant as a hook, and the run would silently lack it."""
    nodes = list(ast.walk(ast.parse(source)))
    used = _names_used_by(kind) | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.id for node in nodes if isinstance(node, ast.Name)}
    # getattr may put a method's name together from any text in the file.
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    stems = [text for text in texts if text.isidentifier()] if "getattr" in used else []
    for base, name, function in _idle_methods(kind, used):
        place = f"{path}, line {inspect.unwrap(function).__code__.co_firstlineno}: {base.__name__}.{name}"
        if name == "demote":
            raise InputError(f"{place} is never called, as it follows a spent turn. Add quantum, or remove it.")
        if not any(stem in name for stem in stems):
            raise InputError(
                f"{place} is never called: the hooks are {', '.join(_HOOKS)}. "
                "Use one of them, or start a helper's name with an underscore."
            )


def _idle_methods(kind: type, used: set[str]) -> Iterator[tuple[type, str, FunctionType]]:
    """Yields each public method that is neither a hook nor among the names used, with its class and its name."""
    hooks = set(_HOOKS) if hasattr(kind, "quantum") else set(_HOOKS) - {"demote"}
    for base in kind.__mro__:
        for name, function in _methods(base).items() if base.__module__ == kind.__module__ else ():
            if not (name.startswith("_") or name in hooks or name in used):
                yield base, name, function


@lru_cache(maxsize=16)
def _module(path: str, source: bytes) -> ModuleType:
    """Runs the policy's source once, and returns it as a module."""
    module = ModuleType(f"fleetfit_policy_{abs(hash((path, source)))}")
    module.__file__ = path
    # Dataclasses look their module up by name.
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise _failure(path, error, path) from None
    return module


def _failure(path: str, error: BaseException, *files: str) -> InputError:
    """Returns an error that names the last line of the policy's own files in the traceback."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    line = error.lineno if isinstance(error, SyntaxError) else lines[-1] if lines else None
    place = path if line is None else f"{path}, line {line}"
    if isinstance(error, BrokenRuleError):
        return InputError(f"{place}: the scheduler {error}")
    return InputError(f"{place}: the policy raised {type(error).__name__}: {error}. Mend it there.")


class _Adapter:
    """What the engine calls. It shows the policy the views of policy.py, and checks what the policy returns."""

    def __init__(self, policy: UserPolicy) -> None:
        self._policy = policy
        given = policy.given
        self._instance = self._call(given) if isinstance(given, type) else self._call(copy.deepcopy, given)
        self.is_preemptive = hasattr(self._instance, "quantum")
        self.only_on_change = bool(getattr(self._instance, "only_on_change", False))

    def view(self, scheduler: UserScheduler, request: Request) -> LiveRequest:
        limits = self._policy.class_limits[request.class_index] if self._policy.class_limits else ClassLimits()
        return LiveRequest.of(self._view(request.facts()), scheduler, request, limits)

    def schedule(self, scheduler: UserScheduler) -> None:
        if (returned := self._call(self._instance.schedule, Step(scheduler))) is not None:
            raise self._wrong("schedule", returned, "nothing, and call step.schedule for each request")
        self._call(check_step, scheduler)

    def rank(self, request: RequestFacts) -> int:
        if not hasattr(self._instance, "rank"):
            return 0
        return self._rank_key("rank", self._call(self._instance.rank, self._view(request)))

    def quantum(self, rank: int) -> int:
        steps = self._call(self._instance.quantum, _rank_of(rank)) if self.is_preemptive else None
        if steps is None or (isinstance(steps, float) and steps == math.inf):
            return UNLIMITED
        if not isinstance(steps, Integral) or int(steps) < 1:
            raise self._wrong("quantum", steps, "a whole number of steps from 1, or None")
        return min(int(steps), UNLIMITED)

    def demote(self, rank: int) -> int:
        if not hasattr(self._instance, "demote"):
            return rank
        return self._rank_key("demote", self._call(self._instance.demote, _rank_of(rank)))

    def pick(self, request: RequestFacts, replicas: list[ReplicaFacts]) -> int:
        views = [
            ReplicaView(number, load, queue, unprefilled_tokens, used_blocks / blocks, hit_tokens)
            for number, load, queue, unprefilled_tokens, used_blocks, blocks, hit_tokens in replicas
        ]
        picked = self._call(self._instance.pick, self._view(request), list(views))
        if not (isinstance(picked, ReplicaView) and picked in views):
            raise self._wrong("pick", picked, "one of the replicas that it was given")
        return picked.number

    def admit(self, request: RequestFacts, backlog: BacklogFacts) -> bool:
        view = BacklogView(backlog[0] / NS_PER_S, *backlog[1:5], backlog[5] / NS_PER_S)
        answer = self._call(self._instance.admit, self._view(request), view)
        if answer is None:
            raise self._wrong("admit", answer, "True or False")
        return bool(self._call(bool, answer))

    def _view(self, facts: RequestFacts) -> RequestView:
        number, arrival_ns, prompt_tokens, priority, class_index, tenant, session, attained_ns, attempt = facts
        classes, tenants = self._policy.class_names, self._policy.tenant_names
        return RequestView(
            number=number,
            arrival_s=arrival_ns / NS_PER_S,
            prompt_tokens=prompt_tokens,
            priority=priority,
            class_name=classes[class_index] if classes else None,
            tenant=(tenants[tenant] or None) if tenants else None,
            session=session if session >= 0 else None,
            attained_s=attained_ns / NS_PER_S,
            attempt=attempt,
        )

    def _call(self, function: Any, *arguments: object) -> Any:
        try:
            return function(*arguments)
        except (Exception, SystemExit) as error:
            path, bases = self._policy.path, class_of(self._policy.given).__mro__
            files = [method.__code__.co_filename for base in bases for method in _methods(base).values()]
            raise _failure(path, error, *([path] if self._policy.source else files)) from error

    def _rank_key(self, method: str, rank: object) -> int:
        """The engine orders integers. Read as an integer, the bits of a positive float keep the float's order."""
        if not isinstance(rank, Real) or math.isnan(value := self._call(float, rank)):
            raise self._wrong(method, rank, "a number")
        key: int = struct.unpack("q", struct.pack("d", abs(value)))[0]
        return -key if value < 0 else key

    def _wrong(self, method: str, value: object, wanted: str) -> InputError:
        policy = self._policy
        return InputError(
            f"{policy.path}: {policy.class_name}.{method} returned {reprlib.repr(value)}. Return {wanted}."
        )


def _rank_of(key: int) -> float:
    """Returns the rank that `_rank_key` made this key from."""
    rank: float = math.copysign(struct.unpack("d", struct.pack("q", abs(key)))[0], key)
    return int(rank) if rank.is_integer() else rank
