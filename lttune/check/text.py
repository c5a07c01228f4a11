"""The text that a model is judged on."""

from pathlib import Path

from lttune.errors import FileError, file_errors

# Written for lttune, in many styles, so that no model has been trained on it.
BUILT_IN = Path(__file__).with_name("text.txt")
DEFAULT_TOKENS, MIN_TOKENS = 1536, 64
MAX_CHARS = 2**24


def read_text(path: Path) -> str:
    try:
        with file_errors("read", path), path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARS + 1)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise FileError(f"{path} is not UTF-8 text; save it as plain text, in UTF-8")
    if len(text) > MAX_CHARS:
        raise FileError(f"{path} has over {MAX_CHARS:,} characters; give a sample of a few pages")
    if not (text := text.strip()):
        raise FileError(f"{path} is empty; give a few pages of text")
    return text
