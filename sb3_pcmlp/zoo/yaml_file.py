"""Reading YAML as people type it."""

import re
from pathlib import Path
from typing import Any

import yaml

# YAML 1.1 wants a dot and a signed exponent, so it takes 1e-3 and 2.5e4 for text.
_EXPONENT_FORM = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                # PyYAML would keep the last one in silence.
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def construct_exponent_form(self, node: yaml.ScalarNode) -> float:
        number = float(node.value)
        return int(number) if number.is_integer() else number


_Loader.add_implicit_resolver("!exponent", _EXPONENT_FORM, list("-+.0123456789"))
_Loader.add_constructor("!exponent", _Loader.construct_exponent_form)


def read_yaml(path: str | Path) -> dict[Any, Any]:
    """Read a file of ``key: value`` lines, in which ``1e-3`` is a float and ``2e4`` an integer.

    :param path: The file, in UTF-8 or UTF-16.
    """
    try:
        with open(path, "rb") as file:
            content = yaml.load(file, _Loader)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8. {error}") from error
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} should hold 'key: value' lines, with a space after each colon.")
    return content
