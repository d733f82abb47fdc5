"""A tokenizer as data that a cache or a run can hold, and back."""

import base64
import json
import tempfile
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from kdcache.errors import KdcacheError, import_extra, reason
from kdcache.specs import MAX_TEXT_LENGTH, Tokenizing

_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_MOST_BYTES = 256 << 20
# Shows what the vocabulary does not: case, accents, spaces, and the tokens that frame a text.
_PROBE = " The Café's  naïve résumé, 12,345.6\n中文 isn't"


def library() -> Any:
    transformers = import_extra("transformers", "hf")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def fetch(name: str, longest: int) -> Tokenizing:
    """That of a repository or a folder. `longest` is the model's own limit, or 0."""
    tokenizer = library().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise KdcacheError(f"hf:{name} has no tokenizer.json. Save its tokenizer beside it.")
    vocabulary = tokenizer.get_vocab()
    others = {
        v
        for k, v in tokenizer.special_tokens_map.items()
        if k != "pad_token" and isinstance(v, str)
    }
    if tokenizer.pad_token_id == max(vocabulary.values()) and tokenizer.pad_token not in others:
        del vocabulary[tokenizer.pad_token]  # added only to pad with
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"].get("merges")
    meaning = (sorted(vocabulary.items()), merges, tokenizer(_PROBE)["input_ids"])
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = (Path(folder, file) for file in _FILES)
        files = {path.name: path.read_text("utf-8") for path in paths if path.exists()}
    limit = min(longest or MAX_TEXT_LENGTH, tokenizer.model_max_length, MAX_TEXT_LENGTH)
    return Tokenizing(
        fingerprint=xxhash.xxh3_64_hexdigest(json.dumps(meaning).encode()),
        vocabulary=max(vocabulary.values()) + 1,
        max_length=limit,
        limit=limit,
        files=base64.b64encode(zlib.compress(json.dumps(files).encode())).decode(),
    )


def write_files(packed: str, folder: Path) -> None:
    try:
        files = json.loads(zlib.decompressobj().decompress(base64.b64decode(packed), _MOST_BYTES))
        for name in files.keys() & _FILES:
            (folder / name).write_text(files[name], "utf-8")
    except (ValueError, TypeError, AttributeError, zlib.error) as error:
        raise KdcacheError(f"The stored tokenizer is damaged ({reason(error)}).") from None


def restore(tokenizing: Tokenizing) -> Any:
    return _restore(tokenizing.files)


@lru_cache(maxsize=4)
def _restore(packed: str) -> Any:
    """As the generic class, so that no stored name chooses the code that runs."""
    with tempfile.TemporaryDirectory() as folder:
        write_files(packed, Path(folder))
        tokenizer = library().PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    return tokenizer
