"""Launch commands, on a page."""

from fleetfit.deploy.launch import preparations
from fleetfit.report.html import blocks
from fleetfit.report.html.blocks import Section


def launch_section(commands: dict[str, str]) -> Section | None:
    """By what each starts."""
    cards = [blocks.card(title[0].upper() + title[1:], blocks.code(command)) for title, command in commands.items()]
    return Section("Launch", "Start the fleet", preparations(commands.values()) or None, cards) if cards else None
