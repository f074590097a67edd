"""Sphinx's settings for the manual. `make docs` builds it."""

import re

from pygments.lexers.special import TextLexer

import scdimred

project = "scdimred"
release = scdimred.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]

myst_heading_anchors = 4  # the anchors that git hosts make, so that one link works in both places
default_role = "code"
highlight_language = "text"
smartquotes_action = "D"  # dashes only: readers copy quoted values into code
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_google_docstring = False
napoleon_use_param = False  # or a text that several arguments share is repeated for each
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"scdimred {release}"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False


def as_plain_text(app, what, name, obj, options, lines):
    """Docstrings are written for `help`, so keep Sphinx from finding markup where there is none."""
    lines[:] = [re.sub(r'(?<=\w)_"', r'\_"', line) for line in lines]  # "X_" would be a link
    if what == "property":
        lines[:] = [line.replace("Default:", "The default is") for line in lines]  # a colon would end a type


def setup(app):
    app.connect("autodoc-process-docstring", as_plain_text, priority=400)  # before napoleon
    app.add_lexer("csv", TextLexer)
