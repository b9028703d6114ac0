"""The text of --help."""

from dusknet.cli.commands import COMMANDS


def format_overview() -> str:
    rows = {name: command.summary for name, command in COMMANDS.items()}
    return (
        "dusknet: Darknet for Python, and far faster\n\n"
        f"usage: dusknet COMMAND ARGUMENTS [flags]\n\n{_table(rows)}\n\n"
        "`dusknet COMMAND --help` lists a command's arguments and flags."
    )


def format_command_help(name: str) -> str:
    command = COMMANDS[name]
    flags = {each: command.flag(each) for each in command.flags}
    rows = {f"-{each} {flag.value_name}": flag.help for each, flag in flags.items()}
    usage = f"usage: dusknet {name} {command.arguments} [flags]"
    return f"{usage}\n\n{command.summary}\n\n{_table(rows)}".rstrip()


def _table(rows: dict[str, str]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(f"  {key:{width}}  {text}" for key, text in rows.items())
