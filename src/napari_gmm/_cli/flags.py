"""Generates flags from pydantic models, so that no name, default or help text is duplicated.

Flag values are parsed as strings, which the model converts and validates. An invalid value
therefore gets the same error message as in Python.
"""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from cyclopts import Group, Parameter
from pydantic import BaseModel, Field
from pydantic.fields import FieldInfo

from napari_gmm._settings import AUTO, ObjectSettings, walk_annotation
from napari_gmm._utils.typed_values import check_number, split_list

Command = Callable[..., int]

_METAVARS = {int: "INT", float: "NUMBER", Path: "PATH", str: "TEXT"}


class ObjectFlags(ObjectSettings):
    """The flags of the setting `objects`: one for each of its fields, and one to request them."""

    objects: bool = Field(
        False, title="Objects", description="Write the table of objects, as --outputs objects does."
    )
    children: str | None = Field(  # type: ignore[assignment]
        None,
        title="Children",
        description="Further segmentations whose objects are counted in each object: the JSON list "
        "that a settings file has under objects.children.",
    )


def add_model_flags(
    model: type[BaseModel], group: Group, field_names: Collection[str] | None = None
) -> Callable[[Command], Command]:
    """Return a decorator that adds a flag for each titled field of `model`, or for `field_names`.

    The command receives the flags that the user passed in `**flags`.
    """

    def decorate_command(command: Any) -> Command:
        signature = inspect.signature(command)
        parameters = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD
        ]
        parameters += [
            _make_flag_parameter(name, field, group, show_default=field_names is None)
            for name, field in model.model_fields.items()
            if field.title and (field_names is None or name in field_names)
        ]
        command.__signature__ = signature.replace(parameters=parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate_command


def extract_field_values(model: type[BaseModel], flags: dict[str, Any]) -> dict[str, Any]:
    """Return the `flags` that are fields of `model`. Lists may have commas; "auto" clears one."""
    values = {name: value for name, value in flags.items() if name in model.model_fields}
    for name, value in values.items():
        flag = f"--{name.replace('_', '-')}"
        field_types = list(walk_annotation(model.model_fields[name].annotation))
        if Path in field_types and value is not None and Path(value).exists():
            continue
        if isinstance(value, list):
            tokens = split_list(" ".join(value), flag)
            is_auto = [token.lower() for token in tokens] == [AUTO]
            values[name] = model.model_fields[name].default if is_auto else tokens
        elif isinstance(value, str) and (int in field_types or float in field_types):
            check_number(value, flag)
    return values


def _make_flag_parameter(
    name: str, field: FieldInfo, group: Group, show_default: bool
) -> inspect.Parameter:
    field_types = list(walk_annotation(field.annotation))
    is_list = any(get_origin(field_type) is tuple for field_type in field_types)
    literals = [field_type for field_type in field_types if get_origin(field_type) is Literal]
    choices = [choice for literal in literals for choice in get_args(literal)]
    metavar = next(
        (_METAVARS[field_type] for field_type in _METAVARS if field_type in field_types), "CHOICE"
    )
    if float in field_types and Path in field_types:
        metavar = "NUMBER|PATH"
    help_text = field.description or ""
    if choices and int not in field_types:
        help_text += f" One{' or more' * is_list} of: {', '.join(choices)}."
    parameter = Parameter(
        help=help_text,
        group=group,
        metavar=None if bool in field_types else metavar + "..." * is_list,
        consume_multiple=1 if is_list else None,
        negative_iterable=(),
        json_list=False,
        show_default=str(field.default) if show_default and field.default else False,
    )
    token_type = bool if bool in field_types else list[str] if is_list else str
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[token_type | None, parameter],
    )
