"""Which settings each command takes, and the groups in which its help lists them."""

from collections.abc import Iterator
from typing import NamedTuple

from fleetfit.cli.commands import Command
from fleetfit.scenario.keys import NAMED_SETTINGS, Setting
from fleetfit.scenario.settings import FILE_SETTINGS, TABLE_SETTINGS

_SECTION_TITLES = {
    "slo": "more on the target",
    "workload": "traffic",
    "hardware": "model and GPU",
    "fleet": "pools and routing",
    "server": "server, under vLLM's names",
    "admission": "admission control",
    "scaling": "scaling and failures",
    "cost": "prices",
}
# Settings that make a group of their own, after the rest of their section.
_TOPICS = {
    "sessions and shared prefixes": (
        "turns think_time fan_out system_prompt_tokens system_prompts users prefix_source prefix_hit_rate"
    ),
    "timeouts and retries": "timeout retries retry_backoff",
    "schedulers and swapping": (
        "scheduler quantum mlfq_quanta mlfq_skip_join mlfq_boost "
        "preemption_mode swap_space swap_link swap_watermark swap_delay"
    ),
    "speculation and SGLang": "draft_tokens draft_acceptance draft_cost prefill_first reserved_output_tokens",
}
_TOPIC_OF = {name: title for title, names in _TOPICS.items() for name in names.split()}


class Group(NamedTuple):
    title: str
    settings: list[Setting]


def common_group(command: Command) -> Group:
    return Group("common flags", [NAMED_SETTINGS[name] for name in command.common.split()])


def other_groups(command: Command) -> Iterator[Group]:
    rest = {name: setting for name, setting in NAMED_SETTINGS.items() if name not in command.common.split()}
    for section in command.sections or (name for name in _SECTION_TITLES if name not in command.without_sections):
        groups: dict[str, list[Setting]] = {_SECTION_TITLES[section]: []}
        for name, setting in rest.items():
            if setting.key.startswith(f"{section}.") and name not in FILE_SETTINGS:
                groups.setdefault(_TOPIC_OF.get(name, _SECTION_TITLES[section]), []).append(setting)
        yield from (Group(*entry) for entry in groups.items())
    names = TABLE_SETTINGS if command.reads_measurements else FILE_SETTINGS
    yield Group("reading a file", [rest[name] for name in names if name in rest])
