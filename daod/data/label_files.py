"""Label files as text, JSON, YAML or XML. Every failure names the file."""

# ruff: noqa: PTH116, PTH123 (making a Path for each of many small files takes as long as reading it)

import json
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import yaml
from defusedxml import DefusedXmlException, ElementTree

from daod.errors import DaodError

MAX_IMAGE_LABEL_BYTES = 2**26  # for a file about one image, or a list of images or classes
MAX_SET_LABEL_BYTES = 2**31  # for a COCO file, which holds a whole set


def _parse[Parsed](
    path: Path | str, kind: str, parser: Callable[[bytes], Parsed], limit: int = MAX_IMAGE_LABEL_BYTES
) -> Parsed:
    try:
        size = os.stat(path).st_size
        if size > limit:
            raise DaodError(f"{path}: has {size:,} bytes; the limit for this kind of label file is {limit:,}")
        if size == 0:  # also a pipe or a device, which would never end
            return parser(b"")
        with open(path, "rb", buffering=0) as file:
            return parser(file.read())
    except OSError as error:
        raise DaodError(f"{path}: cannot be read: {error.strerror}") from error
    except DefusedXmlException as error:
        raise DaodError(f"{path}: declares XML entities, which are not expanded") from error
    except (ValueError, LookupError, RecursionError, ParseError, yaml.YAMLError) as error:
        raise DaodError(f"{path}: is not valid {kind}: {' '.join(str(error).split())}") from error


def read_json(path: Path | str, limit: int = MAX_SET_LABEL_BYTES) -> Any:
    return _parse(path, "JSON", json.loads, limit)


def read_xml(path: Path | str) -> Element:
    return _parse(path, "XML", lambda content: ElementTree.fromstring(content.lstrip()))


def read_yaml(path: Path | str) -> Any:
    """Parse YAML with every scalar as a string, so that a class named `no` does not become False."""
    return _parse(path, "YAML", lambda content: yaml.load(content, yaml.BaseLoader))


def read_lines(path: Path | str) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    lines = _parse(path, "UTF-8 text", lambda content: content.decode("utf-8-sig").splitlines())
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def numbers(values: Iterable[Any]) -> list[float]:
    """The values as floats. Raises ValueError unless all are finite numbers."""
    found = [float(value) for value in values]
    if not math.isfinite(sum(found)):
        raise ValueError(f"{found} is not finite")
    return found


def is_true(value: object) -> bool:
    """A flag, in any of the ways in which tools write one."""
    return str(value).strip().lower() in ("1", "1.0", "true")
