"""Data sets by name: `tu:NAME` and `qm9` are downloaded once, into the user's cache.

GRAPHKILN_CACHE changes that folder, and GRAPHKILN_MIRROR the source. A damaged download is fetched again.
"""

import os
import re
import zipfile
import zlib
from pathlib import Path
from urllib.parse import urlsplit

from graphkiln.runtime import limits
from graphkiln.runtime.errors import InputError

TUDATASETS = "https://www.chrsmrrs.com/graphkerneldatasets"
QM9 = "https://deepchemdata.s3-us-west-1.amazonaws.com/datasets/molnet_publish"


def locate(path: Path) -> Path:
    """The data set's file if the path is such a name, or else the path itself.

    An existing path wins over the name, unless it is a checkpoint or a bundle.
    """
    name = re.fullmatch(r"tu:([\w.-]+)|qm9", str(path), re.IGNORECASE)
    if name is None or (path.exists() and not (path / "manifest.json").exists()):
        return path
    from urllib.request import url2pathname

    import pooch

    file, mirror = f"{name[1] or 'qm9'}.zip", os.environ.get("GRAPHKILN_MIRROR") or (TUDATASETS if name[1] else QM9)
    if not re.match("https?://", mirror, re.IGNORECASE):
        found = Path(url2pathname(urlsplit(mirror).path) if mirror.startswith("file:") else mirror, file).expanduser()
        if not found.is_file():
            raise InputError(
                f"{path}: there is no {found}; check the name and its letter case, and that GRAPHKILN_MIRROR is an "
                "http(s) address or a folder"
            )
        return found
    url = f"{mirror.rstrip('/')}/{file}"
    cached = Path(os.environ.get("GRAPHKILN_CACHE") or pooch.os_cache("graphkiln"), file).expanduser()
    pooch.get_logger().setLevel("WARNING")
    try:
        if not _is_whole(cached):
            cached.unlink(missing_ok=True)
            if not _is_whole(Path(pooch.retrieve(url, None, file, cached.parent))):
                cached.unlink()
                raise InputError(f"{path}: {url} is not a whole zip file; check the name, or try again")
    except OSError as error:
        raise InputError(f"{path}: {url} cannot be downloaded ({error}); check the name, or give a file") from None
    return cached


def _is_whole(file: Path) -> bool:
    """The publishers give no hashes, but a zip has checksums of its own."""
    try:
        with zipfile.ZipFile(file) as archive:
            limits.check_limit(
                f"the unpacked size of {file}", sum(x.file_size for x in archive.infolist()), limits.UNPACKED_BYTES
            )
            return archive.testzip() is None
    except (FileNotFoundError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError):
        return False
