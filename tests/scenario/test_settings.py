"""A setting is declared once, and all that is known about it follows from its field."""

import pytest

import fleetfit
from fleetfit.errors import InputError
from fleetfit.scenario.declaration import NoFlag, ServedSection, setting
from fleetfit.scenario.keys import SETTINGS, for_pool
from fleetfit.scenario.loading import load_scenario

POOLS = """
[hardware]
gpu = "h100"
tp = 2
[fleet]
prefill = 3
decode_tp = 4
decode_gpu = "h200"
decode_router = "round-robin"
[server]
max_num_seqs = 64
async_scheduling = true
[decode_server]
async_scheduling = false
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "pools.toml").write_text(POOLS)
    return tmp_path / "pools.toml"


def test_a_server_setting_must_say_what_it_is_on_every_server():
    with pytest.raises(TypeError, match=r"Forgetful\.knob needs a Flag or a NoFlag for sglang"):

        class Forgetful(ServedSection, frozen=True, kw_only=True):
            knob: int | None = setting("N", "A knob.", flags=("--knob",))

    class Whole(ServedSection, frozen=True, kw_only=True):
        knob: int = setting("N", "A knob.", default=3, flags=("--knob", NoFlag.FIXED, NoFlag.FIXED))

    assert Whole().knob == 3


def test_a_pools_setting_overrides_one_of_the_same_type():
    own = [each for each in SETTINGS.values() if each.pool]
    assert {"fleet.decode_tp", "prefill_server.engine"} <= {each.key for each in own}
    assert [each.key for each in own if SETTINGS[each.overrides].kind is not each.kind] == []


def test_each_pool_sees_its_own_settings_over_the_shared_ones(config):
    def seen(role):
        own = for_pool(load_scenario(config=config), role)
        hardware, fleet, server = own.hardware, own.fleet, own.server
        return hardware.gpu, hardware.tp, fleet.replicas, fleet.router, server.max_num_seqs, server.async_scheduling

    assert seen("prefill") == ("h100", 2, 3, None, 64, True)
    assert seen("decode") == ("h200", 4, None, "round-robin", 64, False)


@pytest.mark.parametrize(
    ("flag", "value", "section", "field"),
    [
        ("tp", 8, "hardware", "tp"),
        ("tensor_parallel_size", 8, "hardware", "tp"),
        ("gpu", "b200", "hardware", "gpu"),
        ("router", "llm-d", "fleet", "router"),
        ("async_scheduling", True, "server", "async_scheduling"),
    ],
)
def test_a_flag_for_all_pools_displaces_what_a_file_gave_to_one(config, flag, value, section, field):
    decode = for_pool(load_scenario(config=config, settings={flag: value}), "decode")
    assert getattr(getattr(decode, section), field) == value


def test_replicas_displace_a_files_pools_but_are_refused_beside_them(config):
    scenario = load_scenario(config=config, settings={"replicas": 5})
    assert (scenario.fleet.prefill, scenario.fleet.decode_tp, scenario.decode_server.async_scheduling) == (None,) * 3
    with pytest.raises(InputError, match="--replicas cannot be used with --decode-gpu"):
        load_scenario(settings={"replicas": 5, "decode_gpu": "h200"})


def test_commas_separate_compared_values_unless_one_value_holds_them():
    question = {"step_time": "10ms", "count": 3, "prompt_tokens": "10:0.5,20:0.5", "jobs": 1}
    comparison = fleetfit.compare(system_prompt_tokens="0,200", **question)
    assert [point.result.scenario.workload.system_prompt_tokens for point in comparison.points] == [0, 200]
