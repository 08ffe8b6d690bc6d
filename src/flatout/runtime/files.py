"""Reading and writing the files that Flatout stores: bounded, versioned and atomic."""

import contextlib
import json
import os
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

StrPath = str | os.PathLike[str]
# Raises `BadFileError` unless the file at a path is an earlier form of what is to be written there.
Recogniser = Callable[[Path], object]


class BadFileError(ValueError):
    """A file cannot be used. The message is one line, with its name and the cause."""

    def __init__(self, path: StrPath, cause: str) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        return "{}: {}".format(*self.args)


def read_bytes(path: StrPath, *, size_limit: int) -> bytes:
    try:
        with Path(path).open("rb") as file:
            # A pipe or a device reports no size, so the read is bounded as well.
            too_large = os.fstat(file.fileno()).st_size > size_limit
            content = b"" if too_large else file.read(size_limit + 1)
    except OSError as error:
        raise BadFileError(path, f"cannot be read: {error.strerror}") from error
    if too_large or len(content) > size_limit:
        raise BadFileError(path, f"is larger than the limit of {size_limit / 2**20:g} MiB")
    return content


def write_atomically(path: StrPath, content: str | bytes) -> None:
    """Replace `path`, so that a reader or a crash sees all of the old file or all of the new.

    The new file has the old one's mode and, where that is allowed, its owner.
    """
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        if target.exists() and not target.is_file():
            raise BadFileError(path, "cannot be written: it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                if target.exists():
                    _copy_permissions(target.stat(), draft)
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise BadFileError(path, f"cannot be written: {error.strerror}") from error


def _copy_permissions(old: os.stat_result, draft: Path) -> None:
    if hasattr(os, "chown"):
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(draft, owner, group)
    if draft.stat().st_mode != old.st_mode:  # Some file systems refuse every change of mode.
        draft.chmod(stat.S_IMODE(old.st_mode))


def check_outputs(
    outputs: Iterable[tuple[Path | None, Recogniser]], *, inputs: Iterable[StrPath], force: bool
) -> None:
    """Refuse outputs that cannot be written and, unless `force`, those that would destroy a file.

    A command calls this before its work. `None` stands for an output that was not asked for.
    """
    taken = [(Path(path), "one of the inputs") for path in inputs]
    for path, recognise in outputs:
        if path is None:
            continue
        try:
            _check_writable(path)
            if not force:
                with unless_forced():
                    _check_replaceable(path, recognise, taken)
        except OSError as error:
            raise BadFileError(path, f"cannot be written: {error.strerror}") from error
        taken.append((path, "named for two outputs"))


@contextlib.contextmanager
def unless_forced() -> Iterator[None]:
    """Add the way out to a refusal to replace a file."""
    try:
        yield
    except BadFileError as error:
        path, cause = error.args
        raise BadFileError(path, f"{cause}; write elsewhere, or pass --force") from error


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _check_writable(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):
            raise BadFileError(path, "cannot be written: it is not a regular file")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not os.access(folder, os.W_OK | os.X_OK):
        raise BadFileError(path, f"cannot be written: {folder} is read-only")


def _check_replaceable(path: Path, recognise: Recogniser, taken: list[tuple[Path, str]]) -> None:
    for other, role in taken:
        if path.resolve() == other.resolve() or (
            path.exists() and other.exists() and path.samefile(other)
        ):
            raise BadFileError(path, f"is {role}")
    if has_content(path):
        recognise(path)
        if not path.stat().st_mode & stat.S_IWUSR:  # Which renaming over it would ignore.
            raise BadFileError(path, "is read-only")


@dataclass(frozen=True)
class JsonFormat:
    """A kind of JSON file, which opens with its `format` name and `version`."""

    name: str
    version: int
    size_limit: int

    def write(self, path: StrPath, body: dict[str, Any], *, indent: int | None = None) -> None:
        document = {"format": self.name, "version": self.version, **body}
        write_atomically(path, json.dumps(document, indent=indent, allow_nan=False) + "\n")

    def read(self, path: StrPath) -> dict[str, Any]:
        """The whole document, of this version or an older one. See `validated` for its fields."""
        content = read_bytes(path, size_limit=self.size_limit)
        if not content.strip():
            raise BadFileError(path, "is empty")
        try:
            document = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise BadFileError(path, f"is damaged, or not JSON: {error}") from error
        if not isinstance(document, dict) or document.get("format") != self.name:
            raise BadFileError(path, f"is not a {self.name} file")
        version = document.get("version")
        if type(version) is not int or version < 1:
            raise BadFileError(path, f"is damaged: its version is {version!r}")
        if version > self.version:
            raise BadFileError(
                path, f"has version {version}, and this Flatout reads up to {self.version}: upgrade"
            )
        return document


def validated(path: StrPath, document: object, schema: type[T]) -> T:
    """What was read from `path`, as `schema`: a dataclass, or any type that msgspec takes."""
    try:
        return msgspec.convert(document, schema)
    except (msgspec.ValidationError, RecursionError, UnicodeEncodeError) as error:
        raise BadFileError(path, f"is damaged: {error}") from error


def spreadsheet_text(text: str) -> str:
    """`text` as a CSV cell that no spreadsheet takes for a formula."""
    risky = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if risky else text
