"""The `--config FILE` option, which reads a command's defaults from a TOML file.

Top-level keys apply to every command that has the option. A table such as `[optimize]`, `[attack]`
or `[attack.pgd]` applies only to those commands, and overrides the enclosing tables.

Commands, options and contexts are typed `Any`, because newer Typer releases vendor Click.
"""

import difflib
import inspect
import os
import tomllib
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from physpatch.errors import UserError, wrap_errors

from .options import CommandFunction, create_parameter, set_signature

Table = dict[str, Any]

MIN_SUGGESTION_SIMILARITY = 0.7  # This is the `difflib` ratio that a suggested key must reach.


def _apply_config_file(ctx: typer.Context, file: Path | None) -> None:
    # Shell completion sets `resilient_parsing`, and must not fail on an invalid file.
    if file is not None and not ctx.resilient_parsing:
        ctx.default_map = _load_defaults(file, ctx)


ConfigFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="TOML defaults for any option. The command line overrides them.",
        callback=_apply_config_file,
        is_eager=True,
    ),
]


def add_config_option(command: CommandFunction) -> CommandFunction:
    """Return `command` with a `config` parameter, which is not passed on to `command`."""

    @wraps(command)
    def run_command(config: Path | None, **values: Any) -> None:
        command(**values)

    parameters = inspect.signature(command).parameters.values()
    set_signature(run_command, [*parameters, create_parameter("config", ConfigFile)])
    return run_command


def _load_defaults(file: Path, ctx: Any) -> dict[str, Any]:
    """Return the defaults that `file` sets for the command of `ctx`, by parameter name."""
    hint = (
        'Use UTF-8 TOML with lines such as: model = "resnet18". '
        "Put a Windows path in single quotes."
    )
    with wrap_errors(f"Cannot read the config file {file}", hint):
        root_table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    _require_known_keys(file, root_table, ctx.find_root().command, ())
    tables = [root_table]
    for name in _list_command_names(ctx):
        subtable = tables[-1].get(name)
        tables.append(subtable if isinstance(subtable, dict) else {})

    defaults: dict[str, Any] = {}
    for table in tables:
        defaults |= _parse_table(file, table, ctx, is_shared=table is not tables[-1])
    return defaults


def _parse_table(file: Path, table: Table, ctx: Any, is_shared: bool) -> dict[str, Any]:
    """Return the validated values of `table` that apply to the command of `ctx`.

    Args:
        is_shared: Whether `table` applies to other commands as well.
    """
    options = _index_options(ctx.command, is_shared)
    values = {}
    for key, value in table.items():
        option = options.get(_normalize_key(key))
        if option is None or isinstance(value, dict):
            continue
        try:
            values[option.name] = _convert_value(value, option)
            option.process_value(ctx, values[option.name])
        except typer.BadParameter as error:
            cause = " ".join(error.message.split()).rstrip(".")
            hint = f"See physpatch {' '.join(_list_command_names(ctx))} --help."
            if is_shared:
                hint += " If the key is for another command, move it to that command's [table]."
            raise UserError(f"{file}: {key} = {value!r} is invalid: {cause}.\n{hint}") from error
    return values


def _list_command_names(ctx: Any) -> list[str]:
    """Return the subcommands that lead to `ctx`, such as `["attack", "pgd"]`."""
    return [*_list_command_names(ctx.parent), ctx.info_name] if ctx.parent else []


def _normalize_key(key: str) -> str:
    return key.replace("_", "-")


def _index_options(command: Any, is_shared: bool) -> dict[str, Any]:
    """Return the options of `command`, or of every command in a group, by key.

    If `is_shared`, a parameter's name takes precedence over an option with the same spelling.
    A shared `defence` key is thus the model's defence in `compare`, where it is `--through`.
    """
    if subcommands := getattr(command, "commands", None):
        return {
            key: option
            for subcommand in subcommands.values()
            for key, option in _index_options(subcommand, is_shared).items()
        }
    options = [
        parameter
        for parameter in command.params
        if parameter.param_type_name == "option" and parameter.name != "config"
    ]
    by_flag = {option.opts[0].removeprefix("--"): option for option in options}
    by_name = {_normalize_key(option.name): option for option in options}
    return {
        key: by_name.get(key, option) if is_shared else option for key, option in by_flag.items()
    }


def _require_known_keys(file: Path, table: Table, command: Any, path: tuple[str, ...]) -> None:
    """Check the whole file, so that a misspelt key is reported whichever command runs."""
    subcommands = getattr(command, "commands", {})
    options = _index_options(command, is_shared=False)
    location = f" in [{'.'.join(path)}]" if path else ""
    normalized_keys = [_normalize_key(key) for key in table]
    for key, value in table.items():
        if isinstance(value, dict):
            if key not in subcommands:
                raise UserError(
                    f"{file}: [{'.'.join([*path, key])}] is not a command.\n"
                    + _suggest_name(key, subcommands, "Name each table after a command.")
                )
            _require_known_keys(file, value, subcommands[key], (*path, key))
        elif _normalize_key(key) not in options:
            raise UserError(
                f"{file}: '{key}'{location} is not an option.\n"
                + _suggest_name(key, options, "Use an option's name from --help, without the --.")
            )
        elif normalized_keys.count(_normalize_key(key)) > 1:
            raise UserError(f"{file}: '{key}'{location} is set twice.\nRemove one spelling.")


def _suggest_name(key: str, names: dict[str, Any], default_hint: str) -> str:
    """Return a hint with the closest of `names` to `key`, or `default_hint` if none is close."""
    matches = difflib.get_close_matches(
        _normalize_key(key).lower(), names, n=1, cutoff=MIN_SUGGESTION_SIMILARITY
    )
    return f"Did you mean '{matches[0]}'?" if matches else default_hint


def _convert_value(value: Any, option: Any) -> Any:
    """Return `value` in the form that the command-line parser passes to `option`."""
    if option.is_flag:
        if not isinstance(value, bool):
            raise typer.BadParameter("expected true or false, without quotes")
        return value
    if option.nargs > 1:
        if not (isinstance(value, list) and len(value) == option.nargs):
            raise typer.BadParameter(f"expected an array of {option.nargs} values")
        return tuple(map(_convert_scalar, value))
    if option.multiple:
        return list(map(_convert_scalar, value if isinstance(value, list) else [value]))
    return _convert_scalar(value)


def _convert_scalar(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise typer.BadParameter("expected one string or number")
    # Expand `~` as a shell would. Unlike `Path.expanduser`, this preserves all other text.
    return os.path.expanduser(str(value))  # noqa: PTH111
