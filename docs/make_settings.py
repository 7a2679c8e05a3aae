"""Writes docs/settings.md from the settings models: python docs/make_settings.py"""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from napari_gmm._settings import CommonSettings, LocalGmmSettings, ObjectSettings, ThresholdSettings

PAGE = Path(__file__).with_name("settings.md")

_INTRODUCTION = """\
<!-- Made by docs/make_settings.py. Edit the settings models, then run that. -->

# Settings

A setting has the same name in Python and in a settings file. On the command line it has hyphens
for underscores, as in `--edge-strength 40`. The default `None` leaves the choice to the program.
"""
_SECTIONS: list[tuple[str, type[BaseModel], set[str]]] = [
    ("Both methods", CommonSettings, set()),
    ("`threshold`", ThresholdSettings, {"method", *CommonSettings.model_fields}),
    ("`local_gmm`", LocalGmmSettings, {"method", *CommonSettings.model_fields}),
    ("Objects", ObjectSettings, set()),
]
_TYPE_NAMES = {"integer": "whole number", "number": "number", "string": "text"}
_BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to"}


def _describe_values(schema: dict[str, Any]) -> str:
    """Return a description of the values that a JSON schema accepts."""
    if "anyOf" in schema:
        return " or ".join(
            _describe_values(part) for part in schema["anyOf"] if part.get("type") != "null"
        )
    if schema.get("$ref", "").endswith("ChildSegmentation"):
        return "[name with settings](measure.md#objects-within-objects)"
    if "$ref" in schema:
        return "[object settings](#objects)"
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    if schema["type"] == "boolean":
        return "`True`, `False`"
    if schema["type"] == "array":
        article = "one of" if "enum" in schema["items"] else "a"
        return f"list, each {article} {_describe_values(schema['items'])}"
    bounds = [f"{words} {schema[key]:,.10g}" for key, words in _BOUNDS.items() if key in schema]
    return " ".join([_TYPE_NAMES[schema["type"]], *bounds])


def _get_field_schemas(model: type[BaseModel]) -> dict[str, Any]:
    """Return the JSON schema of each field. That of a recursive model is among its definitions."""
    schema = model.model_json_schema()
    return schema["$defs"].get(model.__name__, schema)["properties"]


def render_page() -> str:
    lines = [_INTRODUCTION]
    for heading, model, excluded_names in _SECTIONS:
        lines += [f"## {heading}\n", "| Name | In napari | Default | Values | Meaning |"]
        lines += ["|---|---|---|---|---|"]
        lines += [
            f"| `{name}` | {model.model_fields[name].title or ''} | `{field['default']}` "
            f"| {_describe_values(field)} | {field['description']} |"
            for name, field in _get_field_schemas(model).items()
            if name not in excluded_names
        ]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8", newline="\n")
