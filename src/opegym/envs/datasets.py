"""Where data sets are kept, and fetching one that is not there yet."""

import os
from pathlib import Path

from opegym.core.errors import InputError, describe


def data_folder() -> Path:
    """$OPEGYM_DATA, or else the user's cache folder."""
    import pooch

    return Path(os.environ.get("OPEGYM_DATA") or pooch.os_cache("opegym")).expanduser()


def existing(path: str | Path) -> Path:
    """A path that the user gave, which must exist."""
    given = Path(path).expanduser()
    if not given.exists():
        raise InputError(f"path: there is no file or folder {str(path)!r}")
    return given


def require_online() -> None:
    if os.environ.get("OPEGYM_OFFLINE"):
        raise InputError("OPEGYM_OFFLINE is set")


def fetch(title: str, name: str, url: str, sha256: str) -> Path:
    """The file `name` in the data folder, downloaded first if it is not there."""
    import pooch

    file = data_folder() / name
    if file.exists():
        return file
    try:  # pooch moves the file into place only once its checksum is right
        require_online()
        return Path(pooch.retrieve(url, f"sha256:{sha256}", file.name, file.parent))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{title} could not be downloaded ({describe(error)}). Get {url} another way and save it "
            f"as {file}, or set OPEGYM_DATA to a folder with {name}, or pass path="
        ) from error
