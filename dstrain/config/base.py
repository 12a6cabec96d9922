"""The base class of all settings, whose validation errors name the key and suggest a fix."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from dstrain.config.scalars import for_later, for_setting
from dstrain.errors import UserError, did_you_mean


def as_list(value: Any) -> Any:
    """Coerce the value of a setting that takes a list: a scalar becomes a list of one, and null is empty."""
    return [value] if isinstance(value, str | int | float) else value or ()


Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]


class Settings(BaseModel):
    """A frozen pydantic model that refuses unknown keys. A field's docstring is its documentation."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _settle_unquoted_words(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        types = {field.alias or name: field.annotation for name, field in cls.model_fields.items()}
        return {
            key: for_setting(value, types[key]) if key in types else for_later(value)
            for key, value in values.items()
        }

    @classmethod
    def parse(cls, values: Mapping[str, Any], section: str = "") -> Self:
        """Validate a mapping. A mistake raises `UserError`, with a message that names the key.

        Args:
            values: The settings as the user wrote them.
            section: The config section that holds them, which prefixes the keys in messages.

        Returns:
            An instance of the class.

        Example:
            >>> from dstrain.methods.base import MethodSettings
            >>> class MySettings(MethodSettings):
            ...     margin: float = 1.0
            >>> MySettings.parse({"margin": 2}, "method").margin
            2.0
            >>> MySettings.parse({"margn": 2}, "method")
            Traceback (most recent call last):
            dstrain.errors.UserError: Unknown setting 'method.margn'. Did you mean 'margin'?
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            # A misspelt key often causes a missing one, so it is the better thing to report.
            problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            raise UserError(_explain(cls, problem, section)) from None


def _explain(root: type[Settings], problem: Mapping[str, Any], section: str) -> str:
    path = [str(part) for part in problem["loc"]]
    prefix = f"{section}." if section else ""
    key = (prefix + ".".join(path)).rstrip(".")
    match problem["type"]:
        case "extra_forbidden":
            return f"Unknown setting '{key}'. {_suggest(root, path, prefix)}"
        case "missing":
            return f"The setting '{key}' is required."
        case "value_error":
            reason = problem["msg"].removeprefix("Value error, ")
            return f"{key}: {reason}" if key else reason
        case "model_type":
            return f"'{key}' is a section and takes keys of its own, but it is {problem['input']!r}."
        case "string_type" if isinstance(problem["input"], list | dict):
            return f"{key} is {problem['input']!r}, but it should be text. Put it in quotes."
    rule = problem["msg"].replace("Input", "it", 1).partition(", unable to parse")[0]
    return f"{key} is {problem['input']!r}, but {rule}."


def _suggest(root: type[Settings], path: list[str], prefix: str) -> str:
    *parents, name = [part for part in path if not part.isdigit()] or path
    keys = list(_keys(root))
    if elsewhere := [key for key in keys if key[-1] == name]:
        return f"Did you mean '{prefix}{'.'.join(elsewhere[0])}'?"
    return did_you_mean(name, {key[-1] for key in keys if key[:-1] == parents})


def _keys(annotation: Any) -> Iterator[list[str]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield [name]
            yield from ([name, *inner] for inner in _keys(field.annotation))
    for argument in get_args(annotation):
        yield from _keys(argument)
