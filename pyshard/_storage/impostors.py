"""What people and their downloads leave in the place of a tar."""

import re

_AGAIN = "download the shard again"
_PACK = "`pyshard pack` makes shards of a folder of images"
# How the file starts, and then what it is and what to do.
_KINDS = {
    rb"\Z": f"the file is empty, as after a download that failed; {_AGAIN}",
    rb"version https://(git-lfs|hawser)": "this is a Git LFS pointer, not the tar itself; run "
    "`git lfs pull` in its repository, or download it from a /resolve/ URL and not a /raw/ one",
    rb"/annex/objects/": "this is a git-annex pointer, not the tar itself; run `git annex get`",
    rb"(\xef\xbb\xbf)?\s*<": "this is HTML or XML, not a tar: a server sent a page or an error. "
    f"Read it for the cause, and {_AGAIN} from the file's own link, with a login if it needs one. "
    "A web server's folder cannot be listed: name its pyshard-index.json, or its tars in braces",
    rb"PK(\x03\x04|\x05\x06)": "this is a zip archive, not a tar; unzip it, and name the tars in "
    "it, or run `pyshard pack` on its images",
    rb"7z\xbc\xaf|Rar!\x1a": f"this is a 7z or RAR archive, not a tar; extract it. {_PACK}",
    rb"\x04\x22\x4d\x18": "this is compressed with LZ4; unpack it with `lz4 -d`",
    rb"\x1f\x8b\x08": "this is still gzip after it was unpacked; run `gunzip` on it once yourself",
    rb"PAR1|ARROW1": "this is a Parquet or Arrow table, not a tar. Name the tars; a table beside "
    "them is read by pyshard.Column, and one of URLs is for img2dataset to download",
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP": f"this is an image, not a tar; {_PACK}",
    rb"\0{512}": f"it starts with more zeros than a tar may, as an unfinished download; {_AGAIN}",
    rb"[^\0]*[\s{][^\0]*\Z": "this is text, not a tar. If it is a server's error, read it, and "
    f"{_AGAIN}; if it lists shards, put their paths in a .txt file, one on each line",
}


def what_is(head: bytes) -> str | None:
    """By its first 512 bytes, if those are no tar's."""
    if head[257:262] == b"ustar":
        return None
    return next((text for start, text in _KINDS.items() if re.match(start, head, re.DOTALL)), None)
