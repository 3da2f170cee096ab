"""Takes the options out of an error, so that a test can do what the error advises."""

import ast
import re


def options_in(error):
    """Returns the keyword arguments of each alternative that an error from Python offers."""
    alternatives = (
        re.findall(r'(\w+)=("[^"]*"|[\d.]*\d)', part) for part in re.split(r"; or | or (?=\w+=)", str(error))
    )
    return [{name: ast.literal_eval(text) for name, text in found} for found in alternatives if found]


def flags_in(message):
    """Returns every option of a command that a message names."""
    return [flag.rstrip(".,;") for flag in re.findall(r"--[\w.-]+=\S+", message)]
