"""Local copies of directories in a bucket, such as `gs://bucket/run`. Other modules only use local paths."""

import contextlib
import hashlib
import json
import logging
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from jboxseg.errors import UserError
from jboxseg.io.files import get_cache_directory, replace_atomically, write_json
from jboxseg.io.manifest import MANIFEST_NAME, Manifest
from jboxseg.io.threads import map_with_prefetch

log = logging.getLogger(__name__)
_INDEX_NAME, _LEASE_NAME, _VERSIONS_NAME = ".files.json", ".lease", ".versions.json"
LEASE_SECONDS = 15.0


def is_url(path: str | Path) -> bool:
    return "://" in str(path)


def fetch_path(path: str | Path, skip: tuple[str, ...] = ()) -> Path:
    """Returns `path` or, for a URL, an up-to-date copy in the cache without the directories named in `skip`."""
    if not is_url(path):
        return Path(path).expanduser()
    bucket = Bucket(str(path), "copies")
    bucket.download(skip)
    return bucket.local_path


def fetch_run(path: str | Path) -> Path:
    """Applies `fetch_path` to a run directory, without the parts that only resuming needs."""
    return fetch_path(path, skip=("checkpoints", "labels", "tensorboard"))


@contextlib.contextmanager
def edit_files(directory: str | Path, names: Sequence[str]) -> Iterator[Path]:
    """Yields `directory` or, for a URL, a temporary copy of the files `names`, whose changes are then uploaded."""
    if is_url(directory):
        with Bucket(str(directory), "copies").edit_files([MANIFEST_NAME, *names]) as local_directory:
            yield local_directory
    else:
        yield Path(directory).expanduser()


class Bucket:
    """A remote directory or file, and its copy `local_path`. Each `purpose` has a separate copy."""

    def __init__(self, url: str, purpose: str) -> None:
        import fsspec

        self.url = url.rstrip("/")
        with self._translate_errors():
            self._file_system, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        self.cache_directory = get_cache_directory() / purpose / hashlib.sha256(self.url.encode()).hexdigest()[:32]
        self.local_path = self.cache_directory / (self.url.rpartition("/")[2].strip(".") or "copy")
        self._uploaded_signatures: dict[str, tuple[int, int]] = {}
        self._known_versions: dict[str, str] = {}
        """The remote version of each file when this object last downloaded or uploaded it."""

    def download(self, skip: tuple[str, ...] = ()) -> None:
        """Downloads changed files and removes deleted ones. If the bucket has an index, unlisted files are ignored."""
        self.cache_directory.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.cache_directory / ".copying"), self._translate_errors():
            remote_versions = self._list_remote_versions()
            index = self._get(_INDEX_NAME) if _INDEX_NAME in remote_versions else None
            remote_versions = {
                name: remote_versions[name]
                for name in (json.loads(index) if index else remote_versions)
                if name in remote_versions and not name.endswith("/")
                if {*skip, _LEASE_NAME, ".."}.isdisjoint(name.split("/"))
            }
            versions_path = self.cache_directory / _VERSIONS_NAME
            local_versions = json.loads(versions_path.read_bytes()) if versions_path.exists() else {}
            for name in local_versions.keys() - remote_versions.keys():
                (self.local_path / name).unlink(missing_ok=True)

            def download_file(name: str) -> None:
                if local_versions.get(name) != remote_versions[name] or not (self.local_path / name).exists():
                    with replace_atomically(self.local_path / name) as temporary_path:
                        self._file_system.get_file(self._get_remote_path(name), str(temporary_path))

            list(map_with_prefetch(download_file, remote_versions))
            write_json(versions_path, remote_versions)
        self._known_versions = remote_versions

    def reset_local_copy(self) -> None:
        """Makes the local copy equal to the remote directory, discarding what an earlier job left in it."""
        shutil.rmtree(self.local_path, ignore_errors=True)
        self.download()
        self.local_path.mkdir(exist_ok=True)
        self._uploaded_signatures = self._list_local_signatures()

    def upload(self) -> None:
        """Uploads the manifests, the changed files and the index, and then removes deleted files.

        In this order, the indexed files form a complete run after a crash at any moment. A remote file that another
        program has written in the meantime is kept, and a `UserError` names it.
        """
        signatures = self._list_local_signatures()
        manifest_names = [name for name in signatures if name.endswith(MANIFEST_NAME)]
        changed_names = {name for name in signatures if self._uploaded_signatures.get(name) != signatures[name]}
        deleted_names = self._uploaded_signatures.keys() - signatures.keys()

        def upload_file(name: str) -> None:
            # A log can grow during the upload, and the uploaded manifest would lack its new rows.
            size = signatures[name][0] if name.endswith(".jsonl") and name not in manifest_names else None
            self._put(name, (self.local_path / name).read_bytes()[:size])

        with self._translate_errors():
            foreign_names = self._find_foreign_files(changed_names | deleted_names)
            uploaded_names = changed_names - foreign_names
            for names in (manifest_names, sorted(uploaded_names.difference(manifest_names))):
                list(map_with_prefetch(upload_file, names))
            self._put(_INDEX_NAME, json.dumps(list(signatures)).encode())
            for name in deleted_names - foreign_names:
                self._file_system.rm_file(self._get_remote_path(name))
            versions = self._list_remote_versions()
        self._known_versions |= {name: versions[name] for name in uploaded_names & versions.keys()}
        self._uploaded_signatures = signatures
        if foreign_names:
            raise UserError(
                f"Kept these files of {self.url}, which another program wrote: {', '.join(sorted(foreign_names))}. "
                "Move them and run the command again, or pass --overwrite to replace them."
            )

    @contextlib.contextmanager
    def edit_files(self, names: Sequence[str]) -> Iterator[Path]:
        """Waits for the lease, yields a directory with the files `names`, and uploads their changes in that order."""
        busy_error = UserError(f"Another job holds the lease of {self.url}.")
        with contextlib.ExitStack() as stack:
            while True:
                try:
                    stack.enter_context(self.hold_lease(busy_error))
                    break
                except UserError as error:
                    if error is not busy_error:
                        raise
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            with self._translate_errors():
                contents = {name: content for name in names if (content := self._get(name)) is not None}
            for name, content in contents.items():
                (directory / name).write_bytes(content)
            yield directory
            with self._translate_errors():
                for name in names:
                    if (directory / name).exists() and (directory / name).read_bytes() != contents.get(name):
                        self._put(name, (directory / name).read_bytes())

    @contextlib.contextmanager
    def hold_lease(self, busy_error: UserError) -> Iterator[None]:
        """Locks the directory by rewriting a lease file. A lease expires after `3 * LEASE_SECONDS` without a change."""

        def renew_lease() -> None:
            while not released.wait(LEASE_SECONDS):
                with contextlib.suppress(UserError), self._translate_errors():  # `upload` reports a lasting failure.
                    self._put(_LEASE_NAME, uuid.uuid4().bytes)

        lease_path = self._get_remote_path(_LEASE_NAME)
        with self._translate_errors():
            if lease := self._get(_LEASE_NAME):
                log.info("%s has a lease. Waiting up to %d seconds for it to expire.", self.url, 3 * LEASE_SECONDS)
                for _ in range(12):
                    time.sleep(LEASE_SECONDS / 4)
                    if self._get(_LEASE_NAME) != lease:
                        raise busy_error
                self._file_system.rm_file(lease_path)
            try:
                self._file_system.pipe_file(lease_path, uuid.uuid4().bytes, mode="create")
            except FileExistsError as error:
                raise busy_error from error
        released, thread = threading.Event(), threading.Thread(target=renew_lease, daemon=True)
        thread.start()
        try:
            yield
        finally:
            released.set()
            thread.join()
            with self._translate_errors():
                self._file_system.rm_file(lease_path)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Each storage client has its own exception types.
            reason = f"{type(error).__name__}: {error}"
            remedy = "Check the URL and your credentials. gs:// needs `pip install gcsfs`."
            raise UserError(f"Copying to or from {self.url} failed ({reason}). {remedy}") from error

    def _get_remote_path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _get(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self._file_system.cat_file(self._get_remote_path(name))
        return None

    def _put(self, name: str, content: bytes) -> None:
        self._file_system.pipe_file(self._get_remote_path(name), content)

    def _list_remote_versions(self) -> dict[str, str]:
        return {
            path[len(self._root) :].lstrip("/"): _format_version(details)
            for path, details in self._file_system.find(self._root, detail=True).items()
            if f"{path}/".startswith(f"{self._root}/")
        }

    def _find_foreign_files(self, names: set[str]) -> set[str]:
        """Returns the guarded files among `names` whose remote version is unknown and is not in the manifest."""
        manifest, foreign_names = Manifest(self.local_path), set()
        for name, version in self._list_remote_versions().items():
            if name in names and version != self._known_versions.get(name):
                digests = {file_version.digest for file_version in manifest.get_versions(name)}
                if digests and hashlib.sha256(self._get(name) or b"").hexdigest() not in digests:
                    foreign_names.add(name)
        return foreign_names

    def _list_local_signatures(self) -> dict[str, tuple[int, int]]:
        """Returns the size and modification time of each file. Hidden files other than manifests are local."""
        paths = (path for path in self.local_path.rglob("*") if path.name == MANIFEST_NAME or path.name[0] != ".")
        statuses = {path.relative_to(self.local_path).as_posix(): path.stat() for path in paths if path.is_file()}
        return {name: (status.st_size, status.st_mtime_ns) for name, status in statuses.items()}


def _format_version(details: dict[str, Any]) -> str:
    return repr([details.get(key) for key in ("size", "generation", "ETag", "mtime", "created")])
