"""Text for a language model: running text packed into rows, and one chat a row."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kdcache.config import read_text
from kdcache.errors import KdcacheError
from kdcache.inputs import splits, tables
from kdcache.inputs.source import Array, Content, Listing, UnreadableError
from kdcache.inputs.table_labels import TableLabels
from kdcache.inputs.text import encoding, files
from kdcache.inputs.text.encoding import Chat
from kdcache.inputs.text.sources import TextSource
from kdcache.models.text.tokenizers import restore
from kdcache.padding import PAD
from kdcache.specs import Tokenizing

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXCHANGES = (("prompt", "completion"), ("prompt", "response"), ("question", "answer"))


@dataclass(frozen=True)
class _File:
    name: str
    documents: list[str]
    chats: dict[int, Any]  # by line


class Corpus(TextSource):
    """Its rows depend on the tokenizer, so only what `cut_for` gives can be read."""

    @cached_property
    def files(self) -> list[_File]:
        return [self._read(path) for path in self.paths]

    def _read(self, path: Path) -> _File:
        files.check_size(path)
        if path.suffix.lower() in files.PLAIN:
            splits.refuse_split(self.request)
            return _File(path.name, [read_text(path)], {})
        labels = self._tables[path]
        table, rows = labels.table, self.rows_of(labels.table, labels)
        if not self.reading.text_column and (chats := _chats_in(table)):
            return _File(path.name, [], {table.rows[row].line: chats[row] for row in rows})
        [column] = files.text_columns(table, self.reading, 1)
        texts = (table.rows[row].cells[column] for row in rows)
        return _File(path.name, [text for text in texts if text], {})

    @cached_property
    def _tables(self) -> dict[Path, TableLabels]:
        paths = (path for path in self.paths if path.suffix.lower() not in files.PLAIN)
        return {
            path: TableLabels(files.read_table(path, self.reading), (), "class", self.reading)
            for path in paths
        }

    def held_out_locations(self) -> Sequence[str]:
        names = {split for labels in self._tables.values() for split in labels.splits or ()}
        return splits.held_out_locations(self.request, names)

    def _list(self) -> Listing:
        names = [
            file.name for file in self.files if file.chats or any(map(str.strip, file.documents))
        ]
        return Listing.from_presence(names, [True] * len(names), [])

    def read(self, key: str) -> Content:
        raise UnreadableError("has not been cut into rows")

    def measure(self, content: Content) -> tuple[int, int, int]:
        return 1, np.shape(content)[-1], 1

    def cut_for(self, tokenizing: Tokenizing) -> "PackedCorpus":
        return PackedCorpus(self, tokenizing)


def _chats_in(table: tables.Table) -> list[Any]:
    """Each row's messages as they were written, if the table holds chats."""
    for name in ("messages", "conversations"):
        if name in table.header:
            return table.column(table.header.index(name))
    for names in _EXCHANGES:
        if set(names) <= set(table.header):
            pairs = zip(*(table.column(table.header.index(name)) for name in names), strict=True)
            return [
                [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
                for asked, answer in pairs
            ]
    return []


def _messages(written: Any) -> Chat:
    try:
        messages = [
            {"role": _ROLES.get(role, role), "content": item.get("content", item.get("value"))}
            for item in (json.loads(written) if isinstance(written, str) else written)
            for role in [item.get("role", item.get("from"))]
        ]
    except (ValueError, TypeError, AttributeError):
        messages = []
    if not messages or not all(isinstance(message["content"], str) for message in messages):
        raise UnreadableError("is not a list of messages, each with a role and a text as content")
    if odd := [message["role"] for message in messages if message["role"] not in _KNOWN_ROLES]:
        raise UnreadableError(f"has the role {odd[0]!r}, not one of {', '.join(_KNOWN_ROLES)}")
    return messages


class PackedCorpus(Corpus):
    """A sample is (2, length): tokens, and the one to predict after each, or PAD."""

    def __init__(self, corpus: Corpus, tokenizing: Tokenizing) -> None:
        super().__init__(corpus.request, corpus.paths)
        self.files, self._tables = corpus.files, corpus._tables
        self._rows: dict[str, Array | UnreadableError] = {}
        for file in self.files:
            self._pack(file, tokenizing)
            self._add_chats(file, tokenizing)
        self.say_truncated(len(self._rows), tokenizing)
        rows = [row for row in self._rows.values() if not isinstance(row, UnreadableError)]
        if rows and len(rows) == len(self._rows) and not any((row[1] != PAD).any() for row in rows):
            raise self.no_targets_error("no record has an answer within --max-length")

    def _pack(self, file: _File, tokenizing: Tokenizing) -> None:
        stream, first = encoding.running(file.documents, tokenizing), encoding.opening(tokenizing)
        step = tokenizing.max_length - len(first)
        for start in range(0, len(stream) - 1, step):
            ids = np.array([*first, *stream[start : start + step + 1], PAD], np.int32)
            length = min(len(ids) - 1, tokenizing.max_length)
            self._rows[f"{file.name}, token {start:,}"] = np.stack([ids[:length], ids[1:][:length]])

    def _add_chats(self, file: _File, tokenizing: Tokenizing) -> None:
        if file.chats and not restore(tokenizing).chat_template:
            raise KdcacheError(
                f"{self.name_of(file.name)} holds chats, and the tokenizer has no chat template. "
                "Choose a chat model, or name a column of plain text with --text-column."
            )
        for line, written in file.chats.items():
            key = f"{file.name}, line {line}"
            try:
                ids, is_answer = encoding.chat(_messages(written), tokenizing)
            except UnreadableError as error:
                self._rows[key] = error
                continue
            following = np.r_[np.where(is_answer, ids, PAD)[1:], PAD].astype(np.int32)
            self._rows[key] = np.stack([ids, following])[:, : tokenizing.max_length]
            self.truncated += len(ids) > tokenizing.max_length

    def _list(self) -> Listing:
        return Listing.from_presence(list(self._rows), [True] * len(self._rows), [])

    def read(self, key: str) -> Content:
        if isinstance(row := self._rows.get(key, UnreadableError("is missing")), UnreadableError):
            raise row
        return row

    def cut_for(self, tokenizing: Tokenizing) -> "PackedCorpus":
        return self
