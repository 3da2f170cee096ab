"""The user's declaration of what a file holds, and the messages that ask for one."""

import dataclasses
import math
import numbers
import re
import shlex
from typing import Any

from downscaling.errors import InputError
from downscaling.limits import LONGEST_PERIOD

PRODUCTS = {  # Each completes the sentence "Add this option if the values are ...".
    "hourly": "for the hour that ends at each time stamp",
    "daily": "for the calendar day that holds each time stamp",
    "monthly": "for the calendar month that holds each time stamp",
    "start-stamped": "for periods that start at each time stamp",
    "running-total": "totals that grow from the start of a run",
    "snapshots": "rates at an instant",
    "era5": "single hours of ERA5",
    "era5-land": "ERA5-Land's totals since 00 UTC",
    "era5-monthly": "monthly means of ERA5 or ERA5-Land",
    "era-interim": "ERA-Interim's totals since 00 and 12 UTC",
}
FIELDS = ("variable", "product", "period_hours", "units")


@dataclasses.dataclass(frozen=True)
class Declaration:
    """What the user says about the rain in some files. It supplies what the files do not state."""

    variable: str = ""
    product: str = ""
    period_hours: float | None = None
    units: str = ""  # These replace the units in the file.
    prefix: str = ""  # A command's options start with this, such as "--config.target.". It is empty in Python.

    @property
    def hours(self) -> float | None:
        """The declared length of the accumulation period, if there is one."""
        return {"hourly": 1.0, "daily": 24.0, "snapshots": 0.0}.get(self.product, self.period_hours)

    def option(self, name: str, value: Any) -> str:
        """Returns an option as this user would type it: `product="daily"` or `--config.target.product=daily`."""
        text = f"{value:g}" if isinstance(value, float) else str(value)
        if not self.prefix:
            return f'{name}="{text}"' if isinstance(value, str) and name != "period_hours" else f"{name}={text}"
        name = name if self.prefix.startswith("--config.") else name.replace("_", "-")
        return f"{self.prefix}{name}={shlex.quote(text)}"

    def question(self, cause: str, *products: str, hours: float | None = None) -> str:
        """Returns a message that gives the cause, and the option to add for each possible product.

        `hours` is a likely length of the period. It is only an example, and is never used without being declared.
        """
        period, length = self.option("period_hours", hours or "N"), f"{hours:g}" if hours else "N"
        choices = {
            product: f"{self.option('product', product)} if they are {PRODUCTS[product]}" for product in PRODUCTS
        }
        choices["period"] = f"{period} if they are for the {length} hours that end at each time stamp"
        choices["start-stamped"] = f"{period} with {choices['start-stamped']}"
        return f"{cause}. Say what the values are: add {'; or '.join(choices[product] for product in products)}."


def declare(
    variable: str | None = None,
    product: str | None = None,
    period_hours: float | None = None,
    units: str | None = None,
    *,
    prefix: str = "",
) -> Declaration:
    """Checks what a user typed, and returns it as a `Declaration`."""
    name = re.sub(r"[\s_]+", "-", (product or "").strip().lower())
    found = Declaration((variable or "").strip(), name, period_hours, (units or "").strip(), prefix)
    if name and name not in PRODUCTS:
        raise InputError(f"There is no product {product!r}. Most files need none. The choices: {', '.join(PRODUCTS)}.")
    is_valid = isinstance(period_hours, numbers.Real) and 0 <= period_hours <= LONGEST_PERIOD
    if period_hours is not None and not is_valid:
        raise InputError(f"The period cannot be {period_hours!r}. Give hours, as in {found.option('period_hours', 6)}.")
    if name == "start-stamped" and not period_hours:
        raise InputError(f"Start-stamped periods need their length. Add {found.option('period_hours', 'N')}.")
    if period_hours is not None and not math.isclose(found.hours or 0, period_hours):
        raise InputError(f"The product {name!r} does not have periods of {period_hours:g} hours. Give one of the two.")
    return found


def declared_in(section: Any, prefix: str) -> Declaration:
    """Returns the declaration in a section of a config or a recipe, where a period of 0 means that none is given."""
    return declare(section.variable, section.product, section.period_hours or None, section.units, prefix=prefix)
