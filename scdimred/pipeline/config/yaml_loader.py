"""A YAML loader that keeps text as it was typed.

PyYAML follows YAML 1.1, where `12:00:00` is 43200, `0123` is 83, `NO` is false and `1e4` is text. Here only plain
decimal numbers, true, false and null are anything but text, and a key given twice is an error.
"""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from ...errors import InputError

DEEPEST = 40  # levels of lists and mappings; the code that checks a config is recursive

_WHOLE = r"[-+]?(?:0|[1-9][0-9]*(?:_[0-9]{3})*)"
NUMBER = rf"(?:{_WHOLE}(?:\.[0-9]*)?|[-+]?\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[-+]?\.(?:inf|Inf|INF)"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": _WHOLE,
    "float": NUMBER,
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{kind}", re.compile(f"(?:{pattern})$")) for kind, pattern in _SCALARS.items()]
    }

    _depth = 0

    def scan_plain(self) -> yaml.ScalarToken:
        # YAML takes a no-break space for a letter, and would blame a later line or put the key under another parent.
        token: Any = super().scan_plain()
        if re.search(r"(?:^-?|[:\s])\xa0", token.value):
            problem = "a no-break space, as copied from a web page, stands for a plain space. Type it again"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.start_mark)
        return token

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, self._depth = self.peek_event().start_mark, self._depth + 1
        if self._depth > DEEPEST:
            raise yaml.MarkedYAMLError(problem=f"lists and mappings are nested over {DEEPEST} deep", problem_mark=mark)
        node: Any = super().compose_node(parent, index)
        if node.end_mark is None:  # an alias of a node that is still being read
            raise yaml.MarkedYAMLError(problem="a list or mapping contains itself", problem_mark=mark)
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def parse_yaml(text: str | bytes, where: str) -> Any:
    """Parse YAML text. `where` names it in error messages."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"{where}, line {mark.line + 1}" if mark else where
        raise InputError(
            f"{place}: {error.problem}.\n{mark.get_snippet() if mark else ''}\nWrite each setting once, as `key: "
            "value`, indent with spaces, start a comment with #, and quote a value that holds * : or #."
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"{where} is not YAML text: {error}. Save it as UTF-8.") from None


def read_yaml(path: Path) -> Any:
    try:
        return parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"The config {path} cannot be read: {error.strerror}.") from None
