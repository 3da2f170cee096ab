"""Takes the options out of an error, so that a test can do what the error advises."""

import re


def options_in(error):
    """Returns the keyword arguments of each alternative that an error offers, in Python's form or a command's."""
    parts = re.split(r"; or | or (?=[\w.-]+=)", str(error))
    alternatives = (
        re.findall(r"""(?:--(?:config\.\w+\.|observed-)?)?(\w[\w-]*)=("[^"]*"|[\w./-]*\w)""", p) for p in parts
    )
    return [{name.replace("-", "_"): _value(text) for name, text in found} for found in alternatives if found]


def _value(text):
    return float(text) if re.fullmatch(r"[\d.]+", text) else text.strip('"')


def flags_in(message):
    """Returns every option of a command that a message names."""
    return [flag.rstrip(".,;") for flag in re.findall(r"--[\w.-]+=\S+", message)]
