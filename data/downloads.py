"""Downloads the small data sets into the cache, and verifies their published checksums."""

import hashlib
import os
import shutil
from base64 import b64encode
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import Request, urlopen

from samegraph.errors import UsageError
from samegraph.files.cache import cache_folder, locked, remove_drafts, replacing
from samegraph.files.ownership import is_own, make_own
from samegraph.privacy import without_credentials
from samegraph.progress import Progress

_KERAS = "https://storage.googleapis.com/tensorflow/tf-keras-datasets"
_ZALANDO = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
SOURCES = {
    "mnist": (
        _KERAS,
        {"mnist.npz": "sha256:731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"},
    ),
    "fashion-mnist": (
        _ZALANDO,
        {
            "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": (
        _KERAS,
        {
            "cifar-10-python.tar.gz": (
                "sha256:6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"
            )
        },
    ),
    "cifar100": (
        _KERAS,
        {
            "cifar-100-python.tar.gz": (
                "sha256:85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7"
            )
        },
    ),
}
_TIMEOUT = 60


def downloaded(name: str, progress: Progress) -> Path:
    """Download the data set's missing or damaged files, and return their folder."""
    if name not in SOURCES:
        raise UsageError(f"--dataset {name} cannot be downloaded: give --data-dir")
    site, checksums = SOURCES[name]
    folder = cache_folder("datasets") / name
    site = os.environ.get("SAMEGRAPH_DATA_MIRROR", site).rstrip("/")
    make_own(folder)
    with locked(folder / ".lock", lambda: progress.step(f"Waiting for another run's {name}")):
        remove_drafts(folder)
        for file, checksum in checksums.items():
            if _has_checksum(folder / file, checksum):
                continue
            if (folder / file).exists() and not is_own(folder):
                raise UsageError(f"{folder / file} is not the published file; move or delete it")
            progress.step(f"Downloading {file}")
            _fetch(f"{site}/{file}", folder / file, checksum)
    return folder


def _has_checksum(path: Path, checksum: str) -> bool:
    if not path.is_file():
        return False
    algorithm, _, wanted = checksum.partition(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == wanted


def _fetch(url: str, path: Path, checksum: str) -> None:
    shown = without_credentials(url)
    with replacing(path) as draft:
        try:
            with urlopen(_request(url), timeout=_TIMEOUT) as response, draft.open("wb") as file:
                shutil.copyfileobj(response, file)
        except (OSError, HTTPException, ValueError) as error:
            cause = without_credentials(str(getattr(error, "reason", error)))
            raise UsageError(f"cannot download {shown} ({cause}); give --data-dir") from None
        if not _has_checksum(draft, checksum):
            raise UsageError(f"{shown} does not have the checksum {checksum}; give --data-dir")


def _request(url: str) -> Request:
    """Build the request. Credentials in the URL go to that host only, and never to a redirect's."""
    parts = urlsplit(url)
    credentials, _, host = parts.netloc.rpartition("@")
    request = Request(parts._replace(netloc=host).geturl())
    if credentials:
        encoded = b64encode(unquote_to_bytes(credentials)).decode()
        request.add_unredirected_header("Authorization", f"Basic {encoded}")
    return request
