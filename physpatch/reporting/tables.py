"""Result tables as CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

from physpatch.reporting.audit import MISSING_OBJECT_REASON
from physpatch.schemas.attacks import AttackResult, Comparison, ImageResult, TransferRate
from physpatch.schemas.audits import Audit, ObjectResult
from physpatch.schemas.evaluations import Evaluation, ModelResult, PhotoResult
from physpatch.schemas.runs import ClassRate

Row = dict[str, object]
Table = list[list[str]]  # The first row is the header.

FORMULA_PREFIXES = "=", "+", "-", "@", "\t", "\r"
MEASUREMENT_COLUMNS = (
    "scale",
    "tilt_deg",
    "rotation_deg",
    "exposure",
    "blur_px",
    "colour_error",
    "visible",
)
MARKDOWN_SPECIAL_CHARACTER = re.compile(r"([\\|*_`<>&~^])")
LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
    }
)


def format_distortion(value: float, metric: str, digits: int = 4) -> str:
    """Format a measured distance with `digits` significant digits, and `linf` in 8-bit levels."""
    return f"{255 * value:.{digits}g}/255" if metric == "linf" else f"{value:.{digits}g}"


def to_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Return CSV whose columns are the union of the rows' keys, in order of first appearance."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(dict.fromkeys(column for row in rows for column in row)))
    writer.writeheader()
    for row in rows:
        writer.writerow({column: _escape_formula(value) for column, value in row.items()})
    return buffer.getvalue()


def to_markdown(table: Table) -> str:
    header, *rows = (
        [MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\1", cell) for cell in row] for row in table
    )
    separator = ["---"] * len(header)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, separator, *rows))


def to_latex(table: Table) -> str:
    """Return a booktabs `tabular`, with all but the first two columns right-aligned."""
    header, *rows = (
        " & ".join(cell.translate(LATEX_ESCAPES) for cell in row) + r" \\" for row in table
    )
    alignment = "ll" + "r" * (len(table[0]) - 2)
    lines = (
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
    )
    return "\n".join(lines) + "\n"


def build_evaluation_rows(evaluation: Evaluation) -> list[Row]:
    """Return one row for each pair of a photo or video frame and a model."""
    rows = []
    for group_name, group in evaluation.groups:
        was_patch_searched = any(photo.sticker or photo.cause for photo in group.shots)
        for photo in group.shots:
            for model_result in photo.verdicts:
                row = _build_photo_row(group_name, photo, model_result)
                if was_patch_searched:
                    row |= _build_measurement_columns(photo)
                rows.append(row)
    return rows


def build_class_rows(rates: Sequence[ClassRate]) -> list[Row]:
    """Return one row for each class. A class with no scored image has no rate."""
    return [
        {
            "label": rate.label.index,
            "label_name": rate.label.name,
            "n": rate.n,
            "rate": rate.success_rate if rate.n else None,
            "low": rate.interval[0],
            "high": rate.interval[1],
            "clean_n": rate.clean_accuracy.n,
            "clean_accuracy": rate.clean_accuracy.success_rate,
        }
        for rate in rates
    ]


def build_audit_rows(audit: Audit) -> list[Row]:
    """Return one row for each object, and for each baseline object that has no match."""
    rows = [_build_object_row(result) for result in audit.objects]
    for title in audit.missing_objects or []:
        row: Row = {"name": title, "change": "not compared", "change_reason": MISSING_OBJECT_REASON}
        if audit.not_weaker:
            row |= {"gate": "incomplete", "gate_reason": MISSING_OBJECT_REASON}
        rows.append(row)
    return rows


def build_attack_rows(result: AttackResult) -> list[Row]:
    """Return one row for each input, including the unreadable ones."""
    rows = [_build_image_row(image) for image in result.images]
    for unreadable in result.unreadable:
        rows.append({"file": unreadable.file, "status": "unreadable", "error": unreadable.error})
    return rows


def build_comparison_rows(comparison: Comparison) -> list[Row]:
    """Return one row for each attack output, model and defence, then the clean accuracies."""
    rows = [
        {
            **_build_rate_columns(attack.name, "success", rate),
            **attack.distortion,
            "seconds_per_image": attack.seconds_per_image,
        }
        for attack in comparison.rows
        for rate in attack.cells
    ]
    rows += [_build_rate_columns("none", "accuracy", rate) for rate in comparison.clean_accuracy]
    return rows


def build_comparison_table(comparison: Comparison) -> Table:
    """Return the success rates, with a row for each defence and attack and a column per model."""
    rates_by_name = [(attack.name, attack.cells) for attack in comparison.rows]
    rates_by_name.append(("clean accuracy", comparison.clean_accuracy))
    defences = list(dict.fromkeys(rate.defence for rate in comparison.clean_accuracy))
    model_names = [rate.model for rate in comparison.clean_accuracy if rate.defence == defences[0]]
    table = [["Attack", "Defence", *model_names]]
    for defence in defences:
        for name, rates in rates_by_name:
            cells = [rate.brief for rate in rates if rate.defence == defence]
            table.append([name, defence, *cells])
    return table


def _escape_formula(value: object) -> object:
    """Prevent CSV injection, in which a spreadsheet evaluates a file or class name as a formula."""
    if isinstance(value, str) and value.startswith(FORMULA_PREFIXES):
        return f"'{value}"
    return value


def _build_photo_row(group_name: str, photo: PhotoResult, model_result: ModelResult) -> Row:
    row: Row = {
        "file": photo.file,
        "frame": photo.frame,
        "group": group_name.lower(),
        "model": model_result.model,
        "success": model_result.success,
        "left_out": photo.left_out,
    }
    for rank, prediction in enumerate(model_result.top, 1):
        row[f"top{rank}_index"] = prediction.index
        row[f"top{rank}_name"] = prediction.name
        row[f"top{rank}_confidence"] = prediction.confidence
    if model_result.boxes is not None:
        row["boxes"] = "; ".join(
            f"{detection.summary} at {detection.box}" for detection in model_result.boxes
        )
    row["margin"] = round(photo.margin, 3)
    return row


def _build_measurement_columns(photo: PhotoResult) -> Row:
    return {
        "cause": photo.cause,
        "found": photo.sticker is not None,
        "simulated_margin": photo.simulated_margin,
        **{column: getattr(photo.sticker, column, None) for column in MEASUREMENT_COLUMNS},
    }


def _build_object_row(result: ObjectResult) -> Row:
    area_low, area_high = result.area_interval or (None, None)
    area_95_low, area_95_high = result.area_95_interval or (None, None)
    row: Row = {
        "name": result.name,
        "target": result.target.name if result.target else None,
        "area": result.area,
        "size_mm": result.size_mm,
        "ssim": result.ssim,
        "taken_for": result.taken_for.name if result.taken_for else None,
        "rate": result.rate.success_rate if result.rate else None,
        "artwork_rate": result.artwork.success_rate if result.artwork else None,
        "covers": result.covers,
    }
    if result.baseline:
        row |= {"baseline_area": result.baseline.area, "change": result.baseline.change}
    return row | {
        "problem": result.problem,
        "area_low": area_low,
        "area_high": area_high,
        "area_95": result.area_95,
        "area_95_low": area_95_low,
        "area_95_high": area_95_high,
        "clean_accuracy": result.clean_accuracy.success_rate if result.clean_accuracy else None,
        "occluded_fraction": result.occluded_fraction,
        "attack_fault": result.attack_fault,
        "change_reason": result.baseline.reason if result.baseline else None,
        "gate": result.gate,
        "gate_reason": result.gate_reason,
    }


def _build_image_row(image: ImageResult) -> Row:
    """Return one input's columns. Those of the `adversarial` output have no prefix."""
    row: Row = {
        "file": image.file,
        "status": image.status,
        "label": image.label.index,
        "label_name": image.label.name,
        "clean_index": image.clean.index,
        "clean_name": image.clean.name,
    }
    for name, output in image.outputs.items():
        prefix = "" if name == "adversarial" else f"{name}_"
        columns = {"success": output.success, **dict(output.answer), **output.distortion}
        row |= {prefix + column: value for column, value in columns.items()}
    row |= {f"share_{norm}": component_norm for norm, component_norm in image.shares.items()}
    return row | {"steps": image.steps, "seconds": image.seconds}


def _build_rate_columns(attack_name: str, metric_name: str, rate: TransferRate) -> Row:
    return {
        "attack": attack_name,
        "model": rate.model,
        "defence": rate.defence,
        "measure": metric_name,
        "n": rate.n,
        "rate": rate.success_rate,
        "low": rate.interval[0],
        "high": rate.interval[1],
    }
