import re
import shlex
from pathlib import Path

import pytest

import fleetfit

PAGE = (Path(__file__).parents[1] / "docs" / "policies.md").read_text(encoding="utf-8")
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


@pytest.mark.parametrize("command", re.findall(r"^fleetfit (.*)", PAGE, re.MULTILINE))
def test_the_manuals_policies_run(command, cli, tmp_path, monkeypatch):
    (tmp_path / "my_policies.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    ran = cli(shlex.split(command))
    assert ran.status in (0, 1), ran.err
    assert "p99" in ran.out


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
