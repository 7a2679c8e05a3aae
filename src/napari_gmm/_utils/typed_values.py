"""Tokenizes values typed into command-line flags and form fields."""

import re

from napari_gmm._errors import InputError

# One comma between two integers: a decimal comma, a thousands separator or a list separator.
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+(e[+-]?\d+)?", re.IGNORECASE)
# A group with a leading zero, as in 1,000,000 or 1,050.5, is not a list item.
_DIGIT_GROUP = re.compile(r"\d,0\d")


def split_list(text: str, name: str) -> list[str]:
    """Split `text` at whitespace and commas. `name` is the flag or field, for error messages.

    A comma that may be part of a number, as in "1,25", raises InputError. "1, 25", "0.5,0.5" and
    "2,1,1" are unambiguous.
    """
    for token in text.split():
        if _is_ambiguous(token := token.strip(",")):
            raise InputError(
                f"{name} {token} is ambiguous. Write {_format_suggestions(token)} for one number, "
                f"or {token.replace(',', ' ')} for a list."
            )
    return text.replace(",", " ").split()


def check_number(text: str, name: str) -> None:
    """Raise InputError, with the accepted notations, if the number in `text` has a comma."""
    if _is_ambiguous(token := text.strip()):
        raise InputError(
            f"{name} {token} is ambiguous. Write {_format_suggestions(token)}, without a comma."
        )


def _is_ambiguous(token: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(token) or _DIGIT_GROUP.search(token))


def _format_suggestions(token: str) -> str:
    """Return the interpretations of `token` with a decimal comma and with thousands separators."""
    suggestions = [token.replace(",", ".")] if _DECIMAL_COMMA.fullmatch(token) else []
    if not suggestions or re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", token):
        suggestions.append(token.replace(",", ""))
    return " or ".join(suggestions)
