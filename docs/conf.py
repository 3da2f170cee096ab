"""Settings for Sphinx. The site's sources are the README, the changelog and `docs/`, as they are in the repository."""

import os
import re
from importlib import metadata
from typing import Any

project, release = "Rainfall downscaling", metadata.version("rainfall-downscaling")
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc, include_patterns = "README", ["README.md", "CHANGELOG.md", "docs/*.md", "docs/notebooks/*.ipynb"]
html_theme, html_title, html_show_copyright = "furo", project, False
default_role, myst_heading_anchors = "literal", 3
add_module_names, autodoc_typehints, autodoc_member_order, napoleon_use_ivar = False, "none", "bysource", True
nb_execution_mode, nb_execution_timeout, nb_execution_raise_on_error = "force", 600, True
nb_execution_in_temp, nb_merge_streams = True, True
os.environ["TQDM_DISABLE"] = "1"  # A page would show every update of a notebook's progress bar as a line of its own.


def add_contents(app: Any, page: str, source: list[str]) -> None:
    """Makes the site's menu from the README's table of pages, so that the pages are listed only once."""
    if page == root_doc:
        pages = re.findall(r"^\| \[.*?\]\((.*?)\.\w+\) \|", source[0], re.MULTILINE)
        source[0] += "\n".join(["\n```{toctree}\n:hidden:", *pages, "CHANGELOG", "```\n"])


def setup(app: Any) -> None:
    app.connect("source-read", add_contents)
