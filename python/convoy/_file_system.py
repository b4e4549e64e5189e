"""Files on the local disk, HDFS or S3, under the names of Paddle's file-system clients."""

import os
from collections.abc import Iterable
from os import fsdecode, fsencode
from typing import TypedDict

from . import _native

StrPath = str | os.PathLike[str]


class FileInfo(TypedDict):
    path: str
    size: int


class FileSystem:
    """The files at a local path, or at a file://, hdfs://, webhdfs:// or s3:// URL.

    A path is relative to ``url``, or absolute, or a URL on the same service. A passing fault is
    retried. An outage is then an ``OSError``, and never reads as a missing file.
    """

    def __init__(self, url: StrPath = ".") -> None:
        self._url = os.fspath(url)
        self._native = _native.FileSystem(fsencode(url))

    def __repr__(self) -> str:
        return f"FileSystem({self._url!r})"

    def is_exist(self, fs_path: StrPath) -> bool:
        return self._native.is_exist(fsencode(fs_path))

    def is_dir(self, fs_path: StrPath) -> bool:
        return self._native.is_dir(fsencode(fs_path))

    def is_file(self, fs_path: StrPath) -> bool:
        return self._native.is_file(fsencode(fs_path))

    def ls_dir(self, fs_path: StrPath) -> tuple[list[str], list[str]]:
        """The sorted base names of the directories and the files in it, if it is a directory."""
        dirs, files = self._native.ls_dir(fsencode(fs_path))
        return list(map(fsdecode, dirs)), list(map(fsdecode, files))

    def list_dirs(self, fs_path: StrPath) -> list[str]:
        return self.ls_dir(fs_path)[0]

    def list_files_info(self, path_list: StrPath | Iterable[StrPath]) -> list[FileInfo]:
        """Lists the files among the paths, and the files directly inside the directories."""
        paths = [path_list] if isinstance(path_list, str | os.PathLike) else path_list
        files = self._native.list_files_info(list(map(fsencode, paths)))
        return [{"path": fsdecode(path), "size": size} for path, size in files]

    def cat(self, fs_path: StrPath) -> str:
        """A file as UTF-8 text, with other bytes as surrogate escapes. Empty if it is no file."""
        return self._native.cat(fsencode(fs_path)).decode(errors="surrogateescape")

    def mkdirs(self, fs_path: StrPath) -> None:
        """Raises ``FileExistsError`` if it is a file."""
        self._native.mkdirs(fsencode(fs_path))

    def touch(self, fs_path: StrPath, exist_ok: bool = True) -> None:
        """Creates an empty file. What exists is left alone, or raises ``FileExistsError``."""
        self._native.touch(fsencode(fs_path), exist_ok)

    def delete(self, fs_path: StrPath) -> None:
        """Deletes a file, or a directory with all that it holds. A missing one is fine."""
        self._native.remove(fsencode(fs_path))

    def mv(
        self,
        fs_src_path: StrPath,
        fs_dst_path: StrPath,
        overwrite: bool = False,
        test_exists: bool = True,
    ) -> None:
        """Renames a file or a directory. Raises ``FileNotFoundError`` or ``FileExistsError``.

        Without ``test_exists``, a move that has already happened is no error.
        """
        self._native.mv(fsencode(fs_src_path), fsencode(fs_dst_path), overwrite, test_exists)

    def rename(self, fs_src_path: StrPath, fs_dst_path: StrPath) -> None:
        """Like ``mv``, but a file may replace an existing file."""
        self._native.rename(fsencode(fs_src_path), fsencode(fs_dst_path))

    def upload(
        self,
        local_path: StrPath,
        fs_path: StrPath,
        multi_processes: int = 5,
        overwrite: bool = False,
    ) -> None:
        """Copies a directory's children into the target, or a file to it or into it.

        Raises ``FileNotFoundError`` or ``FileExistsError`` before anything is copied.
        """
        self._native.upload(fsencode(local_path), fsencode(fs_path), multi_processes, overwrite)

    def download(
        self,
        fs_path: StrPath,
        local_path: StrPath,
        multi_processes: int = 5,
        overwrite: bool = False,
    ) -> None:
        """The reverse of ``upload``."""
        self._native.download(fsencode(fs_path), fsencode(local_path), multi_processes, overwrite)

    def upload_dir(
        self,
        local_dir: StrPath,
        dest_dir: StrPath,
        overwrite: bool = False,
        *,
        multi_processes: int = 5,
    ) -> None:
        """Copies the directory itself into ``dest_dir``, which it creates."""
        self._native.upload_dir(fsencode(local_dir), fsencode(dest_dir), multi_processes, overwrite)

    def need_upload_download(self) -> bool:
        """False for the local disk."""
        return self._native.need_upload_download()
