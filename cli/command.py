"""The Click command class of every subcommand: help panels, negated flags and variadic options.

Contexts, parsers and parameters are typed `Any`, because newer Typer releases vendor Click.
"""

from typing import Any

from typer.core import TyperCommand

from .options import MODEL_OPTIONS, RANGE_OPTIONS

# A repeatable option with one of these names takes every path that follows it.
VARIADIC_OPTIONS = ("--control", "--on", "--stickers")

ARGUMENTS_PANEL = "Arguments"
DEFAULT_PANEL = "Options"
PLACEMENT_RANGES = ("scale", "region", "rotation_deg", "tilt_deg", "zoom")
PRINTER_RANGES = tuple(name for name in RANGE_OPTIONS if name.startswith("ink_"))
# This maps each panel's title to its parameter names, in display order.
HELP_PANELS: dict[str, tuple[str, ...]] = {
    ARGUMENTS_PANEL: (),
    "Model": tuple(MODEL_OPTIONS),
    "Objective": ("label", "target", "universal", "success", "likeness"),
    DEFAULT_PANEL: (),
    "Output": ("out", "paper", "json"),
    "Size and placement": ("size", "max_size", "wrap", "boxes", "digital", *PLACEMENT_RANGES),
    "Lighting and camera ranges": tuple(
        name for name in RANGE_OPTIONS if name not in (*PLACEMENT_RANGES, *PRINTER_RANGES)
    ),
    "Printer ranges": PRINTER_RANGES,
}


class Subcommand(TyperCommand):
    """A command that groups its help into `HELP_PANELS` and supports `VARIADIC_OPTIONS`.

    It also accepts `--no-FLAG` for every flag, so that the command line can override
    `FLAG = true` in a config file.
    """

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows_by_panel: dict[str, list[tuple[str, str]]] = {title: [] for title in HELP_PANELS}
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                rows_by_panel[_get_panel_title(parameter)].append(row)
        for title, rows in rows_by_panel.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def make_parser(self, ctx: Any) -> Any:
        parser = super().make_parser(ctx)
        for flag in self._list_flags_without_negation():
            negation = f"--no-{flag.opts[0].removeprefix('--')}"
            parser.add_option(flag, [negation], flag.name, action="store_const", const=False)
        return parser

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for parameter in self.params:
            if parameter.multiple and parameter.opts[0] in VARIADIC_OPTIONS:
                args = _expand_variadic_option(args, parameter.opts[0])
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        # A negated flag is equivalent to an omitted flag, whose default may be None.
        for flag in self._list_flags_without_negation():
            ctx.params[flag.name] = ctx.params[flag.name] or flag.default
        return super().invoke(ctx)

    def _list_flags_without_negation(self) -> list[Any]:
        return [
            parameter
            for parameter in self.params
            if getattr(parameter, "is_flag", False) and not parameter.secondary_opts
        ]


def _get_panel_title(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return ARGUMENTS_PANEL
    titles = (title for title, names in HELP_PANELS.items() if parameter.name in names)
    return next(titles, DEFAULT_PANEL)


def _expand_variadic_option(arguments: list[str], option: str) -> list[str]:
    """Rewrite `--on a b` as `--on a --on b`, so that `option` accepts an expanded shell glob."""
    expanded: list[str] = []
    for argument in arguments:
        follows_option_value = len(expanded) >= 2 and expanded[-2] == option
        if argument.startswith(f"{option}="):
            expanded += [option, argument.removeprefix(f"{option}=")]
        elif follows_option_value and not argument.startswith("-"):
            expanded += [option, argument]
        else:
            expanded.append(argument)
    return expanded
