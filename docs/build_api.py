"""Writes api.md from the public functions' signatures and docstrings."""

import inspect
import re
from pathlib import Path

import scdimred as sd

PAGE = Path(__file__).with_name("api.md")


def _markdown(docstring):
    text, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", re.sub(r":\w+:(`.*?`)", r"\1", docstring), flags=re.M)
    for heading, body in zip(parts[::2], parts[1::2], strict=True):
        if heading == "Parameters":
            entries = re.findall(r"^(\S.*)\n((?: +.*\n?)+)", body, flags=re.M)
            text += "".join(f"- `{names}`: {' '.join(words.split())}\n" for names, words in entries) + "\n"
        elif heading == "Examples":
            text += f"```pycon\n{body.strip()}\n```\n\n"
        else:
            text += f"**{heading}.** {body}"
    return text.strip()


def _entry(name, function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return f"### {name}\n\n`{name}{inspect.Signature(bare)}`\n\n{_markdown(inspect.getdoc(function))}\n"


def page():
    parts = ["# API reference\n\nMade from the docstrings by `python docs/build_api.py`.\n", "## sd\n"]
    parts += [
        _entry(f"sd.{name}", getattr(sd, name))
        for name in ("read", "write", "convert", "export", "run", "save", "merge_subclusters")
    ]
    settings = (f"- `{name}`: {getattr(type(sd.settings), name).__doc__}" for name in ("workers", "memory", "scratch"))
    parts += ["### sd.settings\n", *settings, "\n`with sd.settings.override(workers=1):` changes them for a while.\n"]
    for space in ("pp", "tl", "get", "metrics", "pl"):
        module = getattr(sd, space)
        own = [name for name in module.__all__ if f".{space}." in getattr(module, name).__module__]
        parts += [f"## sd.{space}\n", *(_entry(f"sd.{space}.{name}", getattr(module, name)) for name in own)]
    parts += ["## sd.estimators\n"]
    parts += [_entry(f"sd.estimators.{name}", getattr(sd.estimators, name)) for name in sd.estimators.__all__]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
