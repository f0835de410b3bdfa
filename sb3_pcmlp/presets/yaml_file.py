"""Reading YAML as people type it: the one reader of presets, RL Zoo files and suites."""

import re
from pathlib import Path
from typing import Any

import yaml

# YAML 1.1 takes 1e-3 and -.5 for text, and 03000 for octal. YAML 1.2 would instead turn `yes` and `off` into text.
_DECIMAL = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?$")
_BASE_60 = re.compile(r"[-+]?\d[\d_]*(:\d\d?)+(\.[\d_]*)?$")
_TEXT = "tag:yaml.org,2002:str"
_LABELLED_SECTIONS = ("envs", "algos")


class _Loader(yaml.SafeLoader):
    def scan_to_next_token(self) -> None:
        """YAML allows a tab wherever it does not indent, as before a comment. PyYAML's scanner would refuse it."""
        super().scan_to_next_token()
        while self.peek() == "\t" and (self.flow_level or not self.allow_simple_key):
            self.forward()
            super().scan_to_next_token()

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0]:
            if _DECIMAL.match(value):
                return "!decimal"
            if _BASE_60.match(value):
                return _TEXT
        return super().resolve(kind, value, implicit)

    def construct_decimal(self, node: yaml.ScalarNode) -> float:
        text = node.value.replace("_", "").lower()
        if "e" in text:
            return int(float(text)) if float(text).is_integer() else float(text)
        return float(text) if "." in text else int(text)

    def construct_document(self, node: yaml.Node) -> Any:
        _refuse_repeated_keys(node)
        _keep_labels_as_typed(node)
        return super().construct_document(node)


_Loader.add_constructor("!decimal", _Loader.construct_decimal)


def _refuse_repeated_keys(node: yaml.Node) -> None:
    """PyYAML would keep the last one in silence."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _refuse_repeated_keys(item)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
            _refuse_repeated_keys(value)


def _keep_labels_as_typed(options: yaml.Node) -> None:
    """A suite's labels are names, also where they look like `off` or `0.10`."""
    for key, section in options.value if isinstance(options, yaml.MappingNode) else []:
        if key.value in _LABELLED_SECTIONS and isinstance(section, yaml.CollectionNode):
            for entry in section.value:
                label, its_options = entry if isinstance(section, yaml.MappingNode) else (entry, entry)
                if isinstance(label, yaml.ScalarNode) and label.value != "<<":
                    label.tag = _TEXT
                _keep_labels_as_typed(its_options)


def read_yaml(path: str | Path) -> dict[Any, Any]:
    """Read a file of ``key: value`` lines, in which ``1e-3`` is a float, and ``2e4`` and ``020000`` are one integer.

    :param path: The file, in UTF-8 or UTF-16.
    """
    try:
        with open(path, "rb") as file:
            content = yaml.load(file, _Loader)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8. {error}") from error
    except yaml.scanner.ScannerError as error:
        advice = "Indent with spaces, not tabs; put a plain space after each colon; and quote a value with symbols."
        raise ValueError(f"{path} is not valid YAML: {error}\n{advice}") from error
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} should hold 'key: value' lines, with a space after each colon.")
    return content
