"""Loads a user's policy, and stands between it and the engine."""

import math
import struct
import sys
import traceback
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral, Real
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from fleetfit.engine import UNLIMITED
from fleetfit.engine.user_policies import BacklogFacts, ReplicaFacts, RequestFacts
from fleetfit.errors import InputError, unknown_name
from fleetfit.policy import BacklogView, ReplicaView, RequestView
from fleetfit.scenario.languages.policy_names import split_user_policy
from fleetfit.simulation.traffic import Traffic
from fleetfit.units import NS_PER_S

Method = Literal["rank", "pick", "admit"]


@dataclass(frozen=True, kw_only=True)
class UserPolicy:
    """Holds the policy's source, so that it hashes, pickles, and stays the same if the file is edited meanwhile."""

    path: str
    source: bytes
    class_name: str
    class_names: tuple[str, ...]
    tenant_names: tuple[str, ...]

    def __call__(self) -> "_Adapter":
        return _Adapter(self)


def load_user_policy(text: str, method: Method, traffic: Traffic) -> UserPolicy:
    path, class_name = split_user_policy(text)
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the policy {path}: {error.strerror}. Check the path.") from None
    classes = {name: value for name, value in vars(_module(path, source)).items() if isinstance(value, type)}
    if class_name not in classes:
        raise InputError(f"{path}: {unknown_name('class', class_name, classes)}")
    if not callable(getattr(classes[class_name], method, None)):
        raise InputError(f"{path}: {class_name} has no method {method}. Add it, as docs/policies.md shows.")
    names = {"class_names": traffic.names("class"), "tenant_names": traffic.names("tenant")}
    return UserPolicy(path=path, source=source, class_name=class_name, **names)


@lru_cache(maxsize=16)
def _module(path: str, source: bytes) -> ModuleType:
    module = ModuleType(f"fleetfit_policy_{abs(hash((path, source)))}")
    module.__file__ = path
    # Dataclasses look their module up by name.
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise _failure(path, error) from None
    return module


def _failure(path: str, error: BaseException) -> InputError:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    line = error.lineno if isinstance(error, SyntaxError) else lines[-1] if lines else None
    place = path if line is None else f"{path}, line {line}"
    return InputError(f"{place}: the policy raised {type(error).__name__}: {error}. Mend it there.")


class _Adapter:
    def __init__(self, policy: UserPolicy) -> None:
        self._policy = policy
        self._instance = self._call(getattr(_module(policy.path, policy.source), policy.class_name))
        self.takes_turns = hasattr(self._instance, "quantum")

    def rank(self, request: RequestFacts) -> int:
        return self._rank_key("rank", self._call(self._instance.rank, self._view(request)))

    def quantum(self, rank: int) -> int:
        steps = self._call(self._instance.quantum, _rank_of(rank)) if self.takes_turns else None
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
            raise _failure(self._policy.path, error) from None

    def _rank_key(self, method: str, rank: object) -> int:
        """The engine orders integers, and those of a float's bits are in the float's order."""
        if not isinstance(rank, Real) or math.isnan(value := self._call(float, rank)):
            raise self._wrong(method, rank, "a number")
        key: int = struct.unpack("q", struct.pack("d", abs(value)))[0]
        return -key if value < 0 else key

    def _wrong(self, method: str, value: object, wanted: str) -> InputError:
        policy = self._policy
        return InputError(f"{policy.path}: {policy.class_name}.{method} returned {value!r}. Return {wanted}.")


def _rank_of(key: int) -> float:
    rank: float = math.copysign(struct.unpack("d", struct.pack("q", abs(key)))[0], key)
    return int(rank) if rank.is_integer() else rank
