"""Launch commands, in the terminal."""

from fleetfit.deploy.launch import preparations
from fleetfit.report.page import Page


def show_commands(page: Page, commands: dict[str, str]) -> None:
    """By what each starts."""
    if first := preparations(commands.values()):
        page.line((first, "dim"))
    for title, command in commands.items():
        page.command(f"Start {title}: ", command)
