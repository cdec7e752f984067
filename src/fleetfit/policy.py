"""A user's own scheduler, router or admission policy: what it is shown, and how it is loaded and called.

docs/python.md describes the views and `Step`.
"""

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
from typing import Any, Literal, NamedTuple

from fleetfit.engine import UNLIMITED, FleetSpec
from fleetfit.engine.gateway import BacklogFacts
from fleetfit.engine.heaps import NEVER
from fleetfit.engine.request import Request, RequestFacts, RequestStatus
from fleetfit.engine.routers import ReplicaFacts
from fleetfit.engine.spec import MAX_TIME_NS
from fleetfit.engine.user_scheduler import MAX_FRUITLESS_CALLS, UserScheduler
from fleetfit.errors import InputError, unknown_name
from fleetfit.scenario.objects import class_of, named_policy
from fleetfit.scenario.parsing import EXAMPLE_SCHEDULERS, is_policy_object, split_user_policy
from fleetfit.units import NS_PER_S
from fleetfit.workload import Trace


class RequestView(NamedTuple):
    """A request as it was sent. It has no output length, because no real server knows that."""

    # Requests are numbered from 0, in the order of sending.
    number: int
    arrival_s: float
    prompt_tokens: int
    priority: int
    class_name: str | None
    tenant: str | None
    # The requests of one session have this number in common.
    session: int | None
    # This is the service that its session's earlier calls had received when it was sent. Its own is not included.
    attained_s: float
    # This is 1, and one more for each retry.
    attempt: int


class ReplicaView(NamedTuple):
    """One serving replica. All its figures except `hit_tokens` are as stale as `--router-refresh` makes them."""

    number: int
    # The load is the requests routed to it that have not ended. The queue is those that it has yet to start.
    load: int
    queue: int
    # These are the prompt tokens of the requests that have yet to finish their prefill.
    unprefilled_tokens: int
    # Requests hold this share of its KV cache, from 0 to 1.
    kv_use: float
    # Its prefix cache has this many tokens of the request being routed.
    hit_tokens: int


class BacklogView(NamedTuple):
    """The requests that have been let in and have not ended."""

    now_s: float
    requests: int
    # This many of them have no first token yet, and their prompts have this many tokens.
    unanswered: int
    unanswered_tokens: int
    replicas: int
    predicted_ttft_s: float


# What `schedule(step)` is given, to see a replica and to form its next batch

_WAITING = (RequestStatus.WAITING, RequestStatus.RESIDENT)
_SCHEDULABLE = (*_WAITING, RequestStatus.RUNNING_PREFILL)
_RUNNING = (RequestStatus.RUNNING, RequestStatus.RUNNING_PREFILL)
_PREEMPTIBLE = (*_RUNNING, RequestStatus.RESIDENT)
_STATES = {
    RequestStatus.WAITING: "is waiting, and has no blocks",
    RequestStatus.RESIDENT: "is waiting, with its blocks",
    RequestStatus.SCHEDULED: "has been scheduled in this step already",
    RequestStatus.RUNNING: "is decoding, and so is in the step already",
    RequestStatus.SWAPPING: "is being swapped",
    RequestStatus.WAITING_FOR_REMOTE_KVS: "is fetching its KV",
}


class ClassLimits(NamedTuple):
    """The time that a class's requests are allowed until their deadline, and between tokens."""

    deadline_ns: int | None = None
    tpot_ns: int | None = None


class BrokenRuleError(Exception):
    """A scheduler has made a choice that no server could carry out. Nothing has been changed."""

    def __init__(self, rule: str, explanation: str) -> None:
        super().__init__(f"breaks the rule '{rule}': {explanation}")


class LiveRequest(RequestView):
    """A request on a replica, always up to date. It is one object throughout, and takes attributes of your own."""

    __hash__, __eq__, __ne__ = object.__hash__, object.__eq__, object.__ne__

    # These come from its class's --slo, and are None where that has no such limit.
    deadline_s: float | None
    tpot_limit_s: float | None
    _scheduler: UserScheduler
    _request: Request

    @classmethod
    def of(cls, view: RequestView, scheduler: UserScheduler, request: Request, limits: ClassLimits) -> "LiveRequest":
        live = cls(*view)
        live._scheduler, live._request = scheduler, request
        live.deadline_s = limits.deadline_ns and (request.arrival_ns + limits.deadline_ns) / NS_PER_S
        live.tpot_limit_s = limits.tpot_ns and limits.tpot_ns / NS_PER_S
        return live

    @property
    def num_tokens(self) -> int:
        """Its prompt and its output so far."""
        return self._scheduler.running.num_tokens_of(self._request) if self._is_in_batch else self._request.num_tokens

    @property
    def num_output_tokens(self) -> int:
        return self.num_tokens - self.prompt_tokens

    @property
    def num_computed_tokens(self) -> int:
        """The tokens whose KV it has, or will have after this step."""
        return self.num_tokens - self._request.num_uncomputed_tokens()

    @property
    def num_blocks(self) -> int:
        """The blocks that it holds on the GPU, shared or not."""
        if self._is_in_batch:
            return self._scheduler.kv_cache.blocks_for(self.num_computed_tokens)
        return self._request.num_blocks

    @property
    def num_preemptions(self) -> int:
        return self._request.num_preemptions

    @property
    def is_decoding(self) -> bool:
        """Whether it has finished a prefill, and has kept the KV since."""
        return self._request.is_decoding

    @property
    def is_finished(self) -> bool:
        """Whether it has left this replica."""
        return self._request not in self._scheduler.views

    @property
    def first_token_s(self) -> float | None:
        return _seconds(self._request.first_token_ns)

    @property
    def last_token_s(self) -> float | None:
        request = self._request
        return _seconds(
            self._scheduler.running.last_token_ns_of(request) if self._is_in_batch else request.last_token_ns
        )

    @property
    def oracle_output_tokens(self) -> int:
        """The length that its output will have. No real server knows it, so add a predictor's error."""
        return self._request.num_final_tokens - self.prompt_tokens

    @property
    def _is_in_batch(self) -> bool:
        return self._request.status == RequestStatus.RUNNING and not self.is_finished


class Step:
    """The next step of one replica. Decoding requests are in it already. Each choice takes effect at once."""

    def __init__(self, scheduler: UserScheduler) -> None:
        self._scheduler = scheduler

    @property
    def now_s(self) -> float:
        return self._scheduler.now_ns / NS_PER_S

    @property
    def waiting(self) -> list[LiveRequest]:
        """Those whose KV is on the GPU, and then the others. Each group is by `rank`, and then by arrival."""
        return self._scheduler.waiting_views()

    @property
    def running(self) -> list[LiveRequest]:
        """Those that are decoding or `prefilling`, by `rank` and then by arrival. vLLM preempts the last."""
        return self._scheduler.views_in_order(self._scheduler.running_requests())

    @property
    def prefilling(self) -> list[LiveRequest]:
        """The running requests that are part way through a prompt, and have no tokens in this step yet."""
        return self._scheduler.views_in_order(self._scheduler.running_prefills.to_list())

    @property
    def token_budget(self) -> int:
        """The tokens that are left of --max-num-batched-tokens."""
        return self._scheduler.token_budget()

    @property
    def free_slots(self) -> int:
        """The sequences that are left of --max-num-seqs."""
        return self._scheduler.free_slots()

    @property
    def free_blocks(self) -> int:
        """The KV blocks that the step leaves, with those being swapped out. Below 0, somebody must be preempted."""
        return self._scheduler.free_blocks()

    @property
    def block_size(self) -> int:
        return self._scheduler.kv_cache.block_size

    @property
    def has_preempted(self) -> bool:
        return self._scheduler.output.has_preempted

    def hit_tokens(self, request: LiveRequest) -> int:
        """Returns the tokens that a waiting request would find in the prefix cache."""
        return self._scheduler.find_hit(self._checked(request, _SCHEDULABLE)).tokens

    def blocks_needed(self, request: LiveRequest, max_tokens: int | None = None) -> int:
        """Returns the blocks that must be free to `schedule` the request."""
        return self._scheduler.blocks_needed(self._checked(request, _SCHEDULABLE), _token_limit(max_tokens))

    def predict_s(self, request: LiveRequest | None = None, max_tokens: int | None = None) -> float:
        """Returns how long the step would take as it stands, or if this request were scheduled too."""
        added = None if request is None else self._checked(request, _SCHEDULABLE)
        return self._scheduler.predict_ns(added, _token_limit(max_tokens)) / NS_PER_S

    def can_schedule(self, request: LiveRequest, max_tokens: int | None = None) -> bool:
        return not self._scheduler.broken_rule(self._checked(request, _SCHEDULABLE), _token_limit(max_tokens))

    def schedule(self, request: LiveRequest, max_tokens: int | None = None) -> None:
        """Gives a waiting or prefilling request its next tokens: by default, as many as the token budget allows."""
        inner, limit = self._checked(request, _SCHEDULABLE), _token_limit(max_tokens)
        if rule := self._scheduler.broken_rule(inner, limit):
            why = {
                "max_num_seqs": "needs a sequence slot, and none is free",
                "token budget": f"needs more tokens than the {self.token_budget:,} that are left",
                "no chunked prefill": "must have its whole prompt in one step, as chunked prefill is off",
                "KV blocks": f"needs {self.blocks_needed(request, max_tokens):,}, and {self.free_blocks:,} are free",
                "swap-out under way": "needs blocks that are still being copied to the host",
                "one swap-in at a time": "must wait for another to come back from the host",
            }[rule]
            raise BrokenRuleError(rule, f"request {request.number} {why}. Ask step.can_schedule first.")
        self._scheduler.schedule_request(inner, limit)

    def pause(self, request: LiveRequest) -> None:
        """Has a running request wait. It gives up its sequence slot, and keeps its blocks."""
        self._scheduler.pause(self._checked(request, _RUNNING), self._scheduler.now_ns)

    def preempt(self, request: LiveRequest, *, recompute: bool = False) -> None:
        """Takes a request's blocks. Under --preemption-mode swap its KV goes to the host, unless `recompute` is set."""
        inner = self._checked(request, _PREEMPTIBLE)
        if recompute:
            self._scheduler.preempt_to_recompute(inner)
        else:
            self._scheduler.preempt(inner, self._scheduler.now_ns)

    def wake_at(self, time_s: float) -> None:
        """Asks for the next call at the first step that starts at or after this time, if nothing changes sooner."""
        if not isinstance(time_s, Real) or math.isnan(time_s):
            raise BrokenRuleError("arguments", f"{time_s!r} is not a time in seconds.")
        time_ns = round(min(max(time_s, 0) * NS_PER_S, MAX_TIME_NS))
        time_ns = NEVER if time_ns >= MAX_TIME_NS else time_ns + int(time_ns / NS_PER_S < time_s)
        self._scheduler.policy.alarm_ns = min(self._scheduler.policy.alarm_ns, time_ns)

    def _checked(self, request: object, statuses: tuple[int, ...]) -> Request:
        scheduler = self._scheduler
        if not (isinstance(request, LiveRequest) and request._scheduler is scheduler):
            raise BrokenRuleError("arguments", f"{request!r} is not one of this replica's requests.")
        inner = request._request
        if not scheduler.is_choosing:
            raise BrokenRuleError("request state", "a step can be used only within schedule.")
        if inner.status not in statuses or inner not in scheduler.views:
            state = "has left this replica" if request.is_finished else _STATES[inner.status]
            raise BrokenRuleError("request state", f"request {request.number} {state}.")
        return inner


def check_step(scheduler: UserScheduler) -> None:
    """Raises `BrokenRuleError` if the step that a scheduler has formed cannot be run."""
    if rule := scheduler.rule_broken_by_step():
        why = {
            "KV blocks": f"step.free_blocks is {scheduler.free_blocks():,}. Preempt until it is 0 or more.",
            "no idle replica": "the step is empty. Schedule a request, or give step.wake_at a later time.",
            "progress": f"no request has had a token in {MAX_FRUITLESS_CALLS:,} calls. Let a prefill finish.",
        }[rule]
        raise BrokenRuleError(rule, why)


def _token_limit(max_tokens: object) -> int:
    if max_tokens is None:
        return -1
    if not isinstance(max_tokens, int | Integral) or int(max_tokens) < 1:
        raise BrokenRuleError("arguments", f"max_tokens is {max_tokens!r}. Give a whole number from 1, or None.")
    return min(int(max_tokens), NEVER)


def _seconds(time_ns: int) -> float | None:
    return None if time_ns < 0 else time_ns / NS_PER_S


# Loading a policy, checking it, and standing between it and the engine

Method = Literal["rank", "pick", "admit"]
_FLAG_OF_METHOD = {"schedule": "--scheduler", "rank": "--scheduler", "pick": "--router", "admit": "--admission"}
_EXAMPLES = Path(__file__).with_name("schedulers.py")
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


def load_user_policy(text: str, method: Method, sample: Trace) -> UserPolicy:
    """Finds a policy by its text in a scenario, and checks that it has the method which its flag calls for."""
    path, source, class_name = (
        (text, b"", class_of(named_policy(text)).__name__) if is_policy_object(text) else _read(text)
    )
    classes, tenants = (sample.labels[label].names if label in sample.labels else () for label in ("class", "tenant"))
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
    """What the engine calls. It shows the policy its views, and checks what the policy returns."""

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
