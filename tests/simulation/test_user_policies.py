import ast
import re

import pytest
from paths import ROOT

import fleetfit
from fleetfit.policy import user_policy_notes
from fleetfit.scenario.loading import load_scenario
from fleetfit.simulation.resolve import resolve_fleet
from fleetfit.simulation.traffic import Traffic

PAGE = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
BUSY = {"example": "agents-h100", "count": 300, "kv_tokens": 60_000}


@pytest.fixture
def policy(tmp_path):
    def write(source, name="Policy"):
        path = tmp_path / "policy.py"
        path.write_text(source)
        return f"{path}:{name}"

    return write


def figures(**settings):
    result = fleetfit.replay(**settings)
    return result.ttft_ms, result.e2e_ms, result.preemptions, result.requests


@pytest.mark.parametrize("fleet", [{}, {"prefill": 1, "decode": 2, "router": "shared-queue"}])
def test_a_scheduler_written_by_a_user_equals_the_built_in_one(policy, fleet):
    shortest = policy("class Policy:\n def rank(self, request): return (request.prompt_tokens - 5000) / 7")
    assert figures(scheduler=shortest, **BUSY, **fleet) == figures(scheduler="shortest-prompt", **BUSY, **fleet)
    levels = policy(
        "class Policy:\n def rank(self, request): return 0\n"
        " def quantum(self, rank): return [10, 50, None][rank]\n def demote(self, rank): return min(rank + 1, 2)"
    )
    assert figures(scheduler=levels, **BUSY, **fleet) == figures(scheduler="mlfq", **BUSY, **fleet)


def test_a_router_and_an_admission_policy_equal_the_built_in_ones(policy):
    fleet = BUSY | {"replicas": 3, "rate": 12}
    least = policy("class Policy:\n def pick(self, request, replicas): return min(replicas, key=lambda r: r.load)")
    assert figures(router=least, **fleet) == figures(router="least-loaded", **fleet)
    limit = policy("class Policy:\n def admit(self, request, backlog): return backlog.requests < 4 * backlog.replicas")
    limited = figures(admission=limit, **fleet)
    assert limited == figures(max_num_queued_reqs=4, **fleet)
    assert limited[-1].rejected > 0


def test_a_policy_sees_names_and_no_output_length(policy):
    source = "class Policy:\n def admit(self, request, backlog): return request.tenant == request.class_name == 'light'"
    result = fleetfit.replay(example="noisy-tenant", duration="20s", admission=policy(source))
    assert result.rejections == {"policy": result.classes["flood"].requests.offered}
    assert not any("output" in field for field in fleetfit.RequestView._fields)


def test_a_plan_can_use_a_users_scheduler(policy):
    own = policy("class Policy:\n def rank(self, request): return 0")
    question = {"step_time": "10ms", "max_num_seqs": 2, "rate": 5, "count": 200, "slo": "ttft.p99<=300ms"}
    assert fleetfit.plan(scheduler=own, **question).best.gpus == fleetfit.plan(**question).best.gpus > 1


@pytest.mark.parametrize(
    ("flag", "source", "message"),
    [
        ("--scheduler", "class Other: pass", "Policy"),
        ("--scheduler", "class Policy: pass", "no method rank"),
        ("--scheduler", "class Policy:\n def rank(self, request) return 0", "line 2"),
        ("--scheduler", "class Policy:\n def rank(self, request):\n  return request.output_tokens", "line 3"),
        ("--scheduler", "class Policy:\n def rank(self, request): return 'first'", "Return a number"),
        ("--scheduler", "class Policy:\n def rank(self, r): return 0\n def quantum(self, rank): return 0", "from 1"),
        ("--router", "class Policy:\n def pick(self, request, replicas): return 7", "one of the replicas"),
        ("--admission", "class Policy:\n def admit(self, request, backlog): pass", "True or False"),
        ("--admission", "import sys\nsys.exit(3)", "line 2"),
    ],
)
def test_a_broken_policy_is_one_clear_line(cli, policy, flag, source, message):
    ran = cli("replay --step-time 10ms --count 3", [flag, policy(source)])
    assert (ran.status, len(ran.err.splitlines())) == (2, 1)
    assert "policy.py" in ran.err
    assert message in ran.err


def test_what_a_policy_prints_stays_out_of_the_json(cli, policy):
    talker = policy("class Policy:\n def rank(self, request):\n  print('ranked')\n  return 0")
    ran = cli("replay --step-time 10ms --count 3 --json", ["--scheduler", talker])
    assert (ran.json["requests"]["completed"], ran.err.count("ranked")) == (3, 3)


def test_a_scenario_file_finds_the_policy_beside_it(policy, tmp_path):
    policy("class Policy:\n def admit(self, request, backlog): return False")
    (tmp_path / "scenario.toml").write_text('[admission]\npolicy = "policy.py:Policy"')
    assert fleetfit.replay(config=tmp_path / "scenario.toml", step_time="10ms", count=3).rejections == {"policy": 3}


RANK = "class Policy:\n def rank(self, request): return 0\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (RANK + " def should_preempt(self, running, waiting): return True", r"line 3: Policy\.should_preempt is never"),
        (RANK + " @staticmethod\n def Quantum(rank): return 1", r"Policy\.Quantum is never called"),
        (RANK + " def demote(self, rank): return 1", "Add quantum"),
        ("class Base:\n def on_finish(self): pass\n" + RANK.replace("Policy", "Policy(Base)"), r"Base\.on_finish"),
    ],
)
def test_a_hook_that_is_never_called_is_an_error(policy, source, message):
    with pytest.raises(fleetfit.InputError, match=message):
        fleetfit.replay(step_time="10ms", count=3, scheduler=policy(source))


def test_helpers_and_the_hooks_of_other_roles_are_legal(policy):
    source = (
        "from collections import Counter\n"
        "class Policy(Counter):\n"
        " def rank(self, request): return self.cost(request) + getattr(self, f'for_{request.class_name}')()\n"
        " def cost(self, request): return 1\n def for_None(self): return 2\n def _unused(self): pass\n"
        " def admit(self, request, backlog): return True"
    )
    assert fleetfit.replay(step_time="10ms", count=3, scheduler=policy(source)).requests.completed == 3


def test_the_parts_of_a_policy_that_can_do_nothing_are_named(policy):
    own = policy("class Policy:\n def rank(self, request): return request.attained_s\n def admit(self, r, b): return 1")

    def notes(**settings):
        scenario = load_scenario(settings={"step_time": "10ms", "count": 3, "scheduler": own} | settings)
        traffic = Traffic(scenario.workload)
        return " ".join(user_policy_notes(resolve_fleet(scenario, traffic).spec, traffic.trace))

    assert re.search(r"admit is not called.*--admission.*request\.attained_s", notes())
    assert notes(turns=2, admission=own) == ""


def test_every_field_is_documented_and_true(policy, trace_file, capsys):
    views = (fleetfit.RequestView, fleetfit.ReplicaView, fleetfit.BacklogView)
    defined = " ".join(re.findall(r"^\| (`[^|]*) \|", PAGE, re.MULTILINE))
    assert [field for view in views for field in view._fields if f"`{field}`" not in defined] == []

    own = policy(
        "class Policy:\n def rank(self, request): return print(tuple(request)) or 0\n"
        " def pick(self, request, replicas): return print(tuple(replicas[0])) or replicas[0]\n"
        " def admit(self, request, backlog): return print(tuple(backlog)[:5]) or True"
    )
    # Steps take 10 ms. The first call takes three, and the second shares its 100 + 3 tokens, less the last output.
    rows = [(0, 100, 3, "s", "chat", "acme", 2), (1, 150, 9, "s", "chat", "acme", 2), (1.005, 50, 1, "t", "b", "", 0)]
    trace = trace_file(rows, ("session", "class", "tenant", "priority"))
    fleetfit.replay(trace, step_time="10ms", kv_tokens=1000, scheduler=own, router=own, admission=own)
    seen = [ast.literal_eval(line) for line in capsys.readouterr().out.splitlines()]
    assert seen[3:] == [
        (1.0, 0, 0, 0, 1),
        (0, 0, 0, 0, 0.0, 102),
        (1, 1.0, 150, 2, "chat", "acme", 0, 0.03, 1),
        (1.005, 1, 1, 150, 1),
        (0, 1, 0, 150, 0.15, 0),
        (2, 1.005, 50, 0, "b", None, 1, 0.0, 1),
    ]
