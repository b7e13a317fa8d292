"""The base of every group of settings. One field serves as keyword, YAML key and command-line flag."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from sffda.errors import UserError, suggestion


class Options(BaseModel):
    """Validated, immutable settings. The docstring under a field is its help text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                known = type(self).model_fields
                fix = suggestion(name, known, f"Choose from {', '.join(known)}.")
                raise UserError(f"Unknown option {name!r}. {fix}") from None
            raise UserError(f"Option {name!r} cannot be {problem['input']!r}. {problem['msg']}.") from None
