"""From texts and chats to token ids."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from kdcache.errors import reason
from kdcache.inputs.source import Array, UnreadableError
from kdcache.models.text.tokenizers import restore
from kdcache.specs import Tokenizing

Chat = list[dict[str, Any]]
_TEXTS_AT_ONCE = 256
_PIECE = re.compile(r".{1,20000}?(?:\Z)|.{20000,}?(?:\S(?=\n)|\Z)", re.DOTALL)
_MARK = "\ue000answer\ue000"


def _batches(texts: Sequence[str], tokenizing: Tokenizing) -> Iterator[Any]:
    backend, left = restore(tokenizing).backend_tokenizer, iter(texts)
    while some := list(islice(left, _TEXTS_AT_ONCE)):
        yield from backend.encode_batch(some, add_special_tokens=False)


def encode(texts: Sequence[str], tokenizing: Tokenizing) -> Iterator[tuple[list[int], bool]]:
    """Each text's ids between the model's own marks, and whether it was cut."""
    backend = restore(tokenizing).backend_tokenizer
    room = tokenizing.max_length - backend.num_special_tokens_to_add(False)
    for tokens in _batches(texts, tokenizing):
        was_cut = len(tokens) > room
        tokens.truncate(room)
        yield backend.post_process(tokens).ids, was_cut


def opening(tokenizing: Tokenizing) -> list[int]:
    """The marks that the model expects before any text."""
    tokens = restore(tokenizing).backend_tokenizer.encode("a")
    return list(tokens.ids[: tokens.special_tokens_mask.index(0)])


def running(documents: Sequence[str], tokenizing: Tokenizing) -> Array:
    """One stream, with the end-of-text token between documents."""
    end = restore(tokenizing).eos_token_id
    pieces = [_PIECE.findall(document) for document in documents]  # cut at line ends, for threads
    found = _batches([piece for own in pieces for piece in own], tokenizing)
    stream = []
    for number, own in enumerate(pieces):
        if number and end is not None:
            stream.append(np.array([end], np.int32))
        stream += [np.array(tokens.ids, np.int32) for tokens in islice(found, len(own))]
    return np.concatenate(stream) if stream else np.zeros(0, np.int32)


def chat(messages: Chat, tokenizing: Tokenizing) -> tuple[Array, Array]:
    """Its ids under the tokenizer's template, and which of them the assistant wrote."""
    tokenizer = restore(tokenizing)

    def rendered(messages: Chat) -> str:
        try:
            return str(tokenizer.apply_chat_template(messages, tokenize=False))
        except Exception as error:  # a template can raise anything
            raise UnreadableError(f"does not fit the chat template ({reason(error)})") from None

    text = rendered(messages)
    tokens = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
    ids, (starts, ends) = np.array(tokens.ids, np.int32), np.array(tokens.offsets).reshape(-1, 2).T
    is_answer = np.zeros(len(ids), bool)
    for turn, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        # Whatever the template writes around an answer, it writes around a stand-in too.
        marked = [*messages[:turn], message | {"content": _MARK}, *messages[turn + 1 :]]
        before, found, after = rendered(marked).partition(_MARK)
        if not (found and text.startswith(before) and text.endswith(after)):
            raise UnreadableError("has an answer that cannot be found in its template's text")
        stop = len(text) - len(after)
        is_answer |= (ends > len(before)) & (starts < stop)
        # The mark that ends the turn is taught too, or the student would never stop.
        for place in np.flatnonzero(starts >= stop)[:2].tolist():
            if (
                ids[place] in tokenizer.added_tokens_decoder
                and not text[stop : starts[place]].strip()
            ):
                is_answer[(starts >= stop) & (starts <= starts[place])] = True
                break
    return ids, is_answer
