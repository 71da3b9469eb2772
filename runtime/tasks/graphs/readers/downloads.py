"""Data sets by name: `tu:NAME` and `qm9` are downloaded once, into the user's cache."""

import os
import re
import zipfile
from pathlib import Path

from graphkiln.runtime.errors import InputError

TUDATASETS = "https://www.chrsmrrs.com/graphkerneldatasets"
QM9 = "https://deepchemdata.s3-us-west-1.amazonaws.com/datasets/molnet_publish"


def locate(path: Path) -> Path:
    """The path itself, unless it names a data set and no file. A folder `qm9` may well be a checkpoint."""
    name = re.fullmatch(r"tu:([\w.-]+)|qm9", str(path), re.IGNORECASE)
    if name is None or (path.exists() and not (path / "manifest.json").exists()):
        return path
    import pooch

    file = f"{name[1] or 'qm9'}.zip"
    url = f"{os.environ.get('GRAPHKILN_MIRROR', TUDATASETS if name[1] else QM9).rstrip('/')}/{file}"
    cache = Path(os.environ.get("GRAPHKILN_CACHE") or pooch.os_cache("graphkiln"))
    pooch.get_logger().setLevel("WARNING")
    try:
        # The publishers give no hashes. A zip's own checksums are tested as it is read.
        found = Path(pooch.retrieve(url, None, file, cache))
    except OSError as error:
        raise InputError(f"{path}: {url} cannot be downloaded ({error}); check the name, or give a file") from None
    if not zipfile.is_zipfile(found):
        found.unlink()
        raise InputError(f"{path}: {url} is not a whole zip file; check the name, or try again")
    return found
