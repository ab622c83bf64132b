"""Fetches files from the Python package index, for the steps that no installer can do."""

import base64
import hashlib
import html
import http.client
import os
import re
import tarfile
import urllib.parse
import urllib.request
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-overlay"


def download(project: str, name_pattern: str, folder: Path) -> Path:
    """Saves the project's first file whose name matches, checked against the index's hash."""
    variables = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
    index = next(filter(None, map(os.environ.get, variables)), "https://pypi.org/simple")
    page = f"{index.rstrip('/')}/{project}/" + ("index.html" if index.startswith("file:") else "")
    for link in re.findall(r'href="([^"]+)"', _read(page).decode()):
        url, fragment = urllib.parse.urldefrag(urllib.parse.urljoin(page, html.unescape(link)))
        name = urllib.parse.unquote(urllib.parse.urlsplit(url).path).rpartition("/")[2]
        if re.fullmatch(name_pattern, name):
            content = _read(url)
            algorithm, _, digest = fragment.partition("=")
            if algorithm == "sha256" and hashlib.sha256(content).hexdigest() != digest:
                raise SystemExit(f"{name} arrived damaged. Try again.")
            (folder / name).write_bytes(content)
            return folder / name
    raise SystemExit(f"The package index has no {name_pattern}.".replace("\\", ""))


def unpack_vllm_source(version: str, top: str, folder: Path) -> Path:
    """Unpacks one top-level folder of vLLM's source release."""
    with tarfile.open(download("vllm", re.escape(f"vllm-{version}.tar.gz"), folder)) as archive:
        for member in archive:
            parts = Path(member.name).parts[1:]
            if parts[:1] == (top,) and ".." not in parts and member.isfile():
                target = folder.joinpath(*parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(archive.extractfile(member).read())  # type: ignore[union-attr]
    return folder / top


def _read(url: str) -> bytes:
    """A private index's login stands in its URL, and stays out of messages and redirects."""
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(url.replace(parts.netloc, host, 1))
    if login:
        token = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    try:
        with urllib.request.urlopen(request, timeout=180) as response:
            return bytes(response.read())
    except (OSError, http.client.HTTPException) as error:
        raise SystemExit(
            f"Cannot fetch {request.full_url}: {error}. Check the network, or set UV_DEFAULT_INDEX."
        ) from None
