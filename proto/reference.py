"""Writes the manual's pages on the API and the settings, from what `buf build` gives it on stdin."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

from bellwire import Error
from bellwire.settings import FIELDS, python_name
from bellwire.spaces import Box, Discrete
from bellwire.v1.settings_pb2 import allowed
from bellwire_server.rpc.access import NEEDS
from bellwire_server.rules import RULES
from bellwire_server.settings.spec import RunSpec
from bellwire_server.settings.table import ROWS, Call, Group

SPECIAL_DEFAULTS: dict[str, str] = {"rule": ROWS["rule"].value, "model": "auto", "seed": "random"}
MADE = "<!-- `make generate` writes this page from proto/bellwire/v1. -->"
SETTINGS = """Give settings to `create_run`, or to `bellwire train` as `--set KEY=VALUE` or in a
[file](cli.md#settings-files). Most runs need none, or only those of the first group.
The defaults below are for a network whose observations are a few floats. Other models and spaces may have
other defaults, and `bellwire runs settings RUN` prints those in force. A **live** setting can
[change](cli.md#runs) as a run goes on."""
API = """The package is `bellwire.v1`. Every call is served over gRPC and [HTTP](http.md), with reflection.
A scope is what a call's [token](operations.md#access) needs."""


class File:
    def __init__(self, proto: Any) -> None:
        self.proto = proto
        self._comments = {tuple(at.path): at.leading_comments for at in proto.source_code_info.location}

    def prose(self, *path: int) -> str:
        """An indented part of a comment becomes a block of code."""
        lines = (line.removeprefix(" ") for line in self._comments.get(path, "").splitlines())
        return "\n".join(re.sub("^  ", "    ", line) for line in lines)

    def cell(self, *path: int) -> str:
        return " ".join(self.prose(*path).split()).replace("|", "\\|")


def kind(name: str) -> str:
    short = name.rpartition(".")[2]
    if short == "Settings":
        return "[Settings](settings.md)"
    return f"[{short}](#{short.lower()})" if name.startswith(".bellwire") else short


def type_of(field: Any, message: Any) -> str:
    if entry := next(
        (each for each in message.nested_type if field.type_name.endswith(f".{each.name}")), None
    ):
        return f"map of {type_of(entry.field[0], entry)} to {type_of(entry.field[1], entry)}"
    name: str = (
        kind(field.type_name) or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    )
    optional = "optional " if field.proto3_optional else ""
    return ("repeated " if field.label == field.LABEL_REPEATED else optional) + name


def api(files: list[File]) -> Iterator[str]:
    yield from ("# API", "", MADE, "", API)
    for file in files:
        for s, service in enumerate(file.proto.service):
            yield from (
                "",
                f"## {service.name}",
                "",
                file.prose(6, s),
                "",
                "| Call | Scope | |",
                "|---|---|---|",
            )
            for m, call in enumerate(service.method):
                stream = ", a stream" * call.client_streaming
                shape = f"`{call.name}`{stream}: {kind(call.input_type)} → {kind(call.output_type)}"
                yield f"| {shape} | {NEEDS.get(call.name, 'admin')} | {file.cell(6, s, 2, m)} |"
    yield from ("", "## Messages")
    for file in files:
        for m, message in enumerate(file.proto.message_type):
            yield from ("", f"### {message.name}", "", file.prose(4, m))
            yield from ("", "| Field | Type | |", "|---|---|---|") if message.field else ()
            for f, field in enumerate(message.field):
                yield f"| `{field.name}` | {type_of(field, message)} | {file.cell(4, m, 2, f)} |"
        for e, enum in enumerate(file.proto.enum_type):
            yield from (
                "",
                f"### {enum.name}",
                "",
                file.prose(5, e),
                "",
                "| Value | Number | |",
                "|---|---|---|",
            )
            for v, value in enumerate(enum.value):
                yield f"| `{value.name}` | {value.number} | {file.cell(5, e, 2, v)} |"


def settings(file: File) -> Iterator[str]:
    m, message = next(each for each in enumerate(file.proto.message_type) if each[1].name == "Settings")
    descriptions = {python_name(field.name): file.cell(4, m, 2, f) for f, field in enumerate(message.field)}
    defaults = {rule: _defaults_of(rule) for rule in RULES}
    # The settings of memory apply under no rule by default.
    with_memory = RunSpec.create(
        Box(shape=(4,)), Discrete(2), {"rule": "retrace", "memory": "gru"}
    ).in_force()
    special = SPECIAL_DEFAULTS | {name: _shown(with_memory[name]) for name in ("memory_size", "burn_in")}
    yield from ("# Settings", "", MADE, "", file.prose(4, m), "", SETTINGS)
    for group in Group:
        yield from ("", f"## {group.value}", "", "| Setting | Allowed | Default | |", "|---|---|---|---|")
        for name, row in ROWS.items():
            if row.group is group:
                live = ", **live**" if Call.CHANGE in row.calls else ""
                cells = (
                    f"`{name}`{live}",
                    _allowed(name),
                    special.get(name) or _default(name, defaults),
                    descriptions[name],
                )
                yield f"| {' | '.join(cells)} |"


def _defaults_of(rule: str) -> dict[str, Any]:
    """The settings in force for a run of that rule, with Discrete actions if the rule takes them."""
    try:
        return RunSpec.create(Box(shape=(4,)), Discrete(2), {"rule": rule}).in_force()
    except Error:
        return RunSpec.create(Box(shape=(4,)), Box(-1, 1, (1,)), {"rule": rule}).in_force()


def _default(name: str, defaults: dict[str, dict[str, Any]]) -> str:
    """Lists a setting's default under each rule. For one that no rule has by itself, it is the row's."""
    rules: dict[str, list[str]] = {}
    for rule, in_force in defaults.items():
        if name in in_force:
            rules.setdefault(_shown(in_force[name]), []).append(rule)
    if not rules:
        return "" if ROWS[name].value is None or ROWS[name].default else _shown(ROWS[name].value)
    if len(rules) > 1 and sum(map(len, rules.values())) == len(RULES):
        usual = max(rules, key=lambda value: len(rules[value]))
        exceptions = [f"{value} for {', '.join(some)}" for value, some in rules.items() if value != usual]
        return "; ".join([*exceptions, f"otherwise {usual}"])
    return "; ".join(
        v if len(some) == len(RULES) else f"{v} for {', '.join(some)}" for v, some in rules.items()
    )


def _allowed(name: str) -> str:
    limits: Any = FIELDS[name].GetOptions().Extensions[allowed]  # type: ignore[index]
    return ", ".join(limits.names) or (f"{limits.min:g} to {limits.max:.7g}" if limits.max else "true, false")


def _shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value).lower()


if __name__ == "__main__":
    contract = FileDescriptorSet.FromString(sys.stdin.buffer.read()).file
    ours = {each.name.rpartition("/")[2]: File(each) for each in contract if each.package == "bellwire.v1"}
    pages = {"settings.md": settings(ours.pop("settings.proto")), "api.md": api(list(ours.values()))}
    for page, lines in pages.items():
        Path(sys.argv[1], page).write_text("\n".join(lines) + "\n", "utf-8")
