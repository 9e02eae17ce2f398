"""Reads a YAML file as text values with line numbers, within limits."""

import io
import json
from pathlib import Path

import yaml

from starloom.models.textfile import FormatError, read_bytes
from starloom.validate.errors import BadInput

MAX_BYTES = 1 << 20
MAX_NODES = 200_000  # with every alias written out
MAX_DEPTH = 32
_CHARACTERS_PER_NODE = 64  # a long text counts as several, since an alias repeats all of it

Entries = dict[str, list[tuple[yaml.Node, yaml.Node]]]

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def place(node: yaml.Node | yaml.Event) -> str:
    assert node.start_mark is not None
    return f"{node.start_mark.name}, line {node.start_mark.line + 1}"


def read(path: Path) -> yaml.Node:
    """The root node. Nothing is constructed from it, so tags and aliases do nothing."""
    text = _text(path)
    stream = io.StringIO(text)
    stream.name = str(path)  # PyYAML puts it in each node's mark
    try:
        _check_size(stream)
        stream.seek(0)
        documents = [node for node in yaml.compose_all(stream, _Loader) if node.value]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = str(error.problem)
        if error.context and error.context_mark:
            cause += f" ({error.context} from line {error.context_mark.line + 1})"
        raise BadInput(f"{path}, line {line}: broken YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        raise BadInput(f"{path}, line {line}: not a YAML text file: {error.reason}") from None
    if not documents:
        raise BadInput(f"{path}, line 1: the file is empty, and needs a list of `actions`")
    if len(documents) > 1:
        raise BadInput(f"{place(documents[1])}: a second YAML document; remove the `---`")
    root: yaml.Node = documents[0]
    return root


def _text(path: Path) -> str:
    try:
        data = read_bytes(path, MAX_BYTES)
    except FormatError as error:
        raise BadInput(str(error)) from None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror or error}") from None
    return data.decode(json.detect_encoding(data), errors="replace")


def _check_size(stream: io.StringIO) -> None:
    nodes = 0
    anchored: dict[str | None, int] = {}  # the nodes that each anchor stands for
    open_nodes: list[tuple[str | None, int]] = []
    for event in yaml.parse(stream, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, nodes))
            anchored[event.anchor] = MAX_NODES  # an alias inside its own anchor has no end
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            anchored[anchor] = nodes - before
        elif isinstance(event, yaml.AliasEvent):
            nodes += anchored.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = weight = 1 + len(event.value) // _CHARACTERS_PER_NODE
            nodes += weight
        if nodes > MAX_NODES:
            cause = "aliases expand to" if isinstance(event, yaml.AliasEvent) else "the file has"
            raise BadInput(f"{place(event)}: {cause} more than {MAX_NODES} values")
        if len(open_nodes) > MAX_DEPTH:
            raise BadInput(f"{place(event)}: nested more than {MAX_DEPTH} levels deep")


def entries(mapping: yaml.Node, depth: int = 0) -> Entries:
    """The key and value nodes of each key, which may repeat. Merge keys (`<<`) are followed."""
    if not isinstance(mapping, yaml.MappingNode):
        raise BadInput(f"{place(mapping)}: expected `key: value` pairs")
    if depth > MAX_DEPTH:
        raise BadInput(f"{place(mapping)}: merged more than {MAX_DEPTH} levels deep")
    own: Entries = {}
    for key, value in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise BadInput(f"{place(key)}: a key must be plain text")
        own.setdefault(key.value.strip(), []).append((key, value))
    merged: Entries = {}
    for _, value in reversed(own.pop("<<", [])):  # the earliest source wins
        for source in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
            merged |= entries(source, depth + 1)
    return merged | own
