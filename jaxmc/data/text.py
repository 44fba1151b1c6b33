"""Reading text files as people save them."""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path

_DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    rb"\x1f\x8b": gzip.decompress,
    rb"BZh\d(1AY|\x17rE)": bz2.decompress,
    rb"\xfd7zXZ\x00": lzma.decompress,
}


def read_text(path: Path) -> str:
    """The text of a file, with "\\n" for every line ending.

    gzip, bzip2 and xz are recognised by content. The encoding is UTF-16 after its byte-order mark,
    otherwise UTF-8, and Windows-1252 if it is not valid UTF-8.

    Raises:
        ValueError: if the file is missing, unreadable, cut off or not text.
    """
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ValueError(f"{path}: cannot be read ({error.strerror}).") from None
    for magic, decompress in _DECOMPRESSORS.items():
        if re.match(magic, raw):
            try:
                raw = decompress(raw)
            except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
                raise ValueError(f"{path}: the archive is cut off or damaged ({error}).") from None
    text = _decode(raw)
    if text is None or "\0" in text:
        raise ValueError(f"{path}: not a text file in UTF-8, or in UTF-16 with a byte-order mark.")
    # Files joined end to end have byte-order marks inside; DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    return re.sub(r"\r\r?\n|\r", "\n", text) if "\r" in text else text


def _decode(raw: bytes) -> str | None:
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if is_utf16 else ["utf-8", "cp1252"]:
        try:
            return raw.decode(encoding)
        except UnicodeDecodeError:
            continue
    return None
