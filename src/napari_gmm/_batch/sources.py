"""Input images with signatures and content hashes, which detect changes to their files."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from napari_gmm._batch.provenance import compute_json_hash
from napari_gmm._errors import InputError
from napari_gmm._utils.filesystem import is_system_file
from napari_gmm.io import Image, read_all
from napari_gmm.io._formats import detect_format

# Inputs up to this size are hashed in every run, as not every file system has a change time.
MAX_ALWAYS_HASHED_BYTES = 64 * 2**20
_READ_BYTES = 2**22


@dataclass(frozen=True, eq=False)
class ImageSource:
    """An image, with a hash of its files' metadata as it was when the header was read."""

    image: Image
    signature: str
    byte_count: int
    stack_axis: str | None = None

    @cached_property
    def path(self) -> Path:
        """The absolute canonical path."""
        return resolve_directory(get_canonical_path(self.image))

    def reopen_if_changed(self) -> ImageSource:
        """Return this source, with its header read again if its files have changed since."""
        if self._is_unchanged():
            return self
        index = (self.image.position or 1) - 1
        images = read_all(self.image.path, stack_axis=self.stack_axis)[index : index + 1]
        if not images or _get_batch_key(images[0]) != _get_batch_key(self.image):
            raise self._make_changed_error()
        signature = _compute_metadata_signature(_get_roots(images[0]))
        return ImageSource(images[0], *signature, self.stack_axis)

    def check_unchanged(self) -> None:
        if not self._is_unchanged():
            raise self._make_changed_error()

    def _is_unchanged(self) -> bool:
        return _compute_metadata_signature(_get_roots(self.image))[0] == self.signature

    def _make_changed_error(self) -> InputError:
        return InputError(
            f"{self.image.path.name} was changed or replaced during the batch: its size, inode or "
            "timestamps differ. Run again once it is completely written."
        )


def open_sources(path: Path, stack_axis: str | None = None) -> list[ImageSource]:
    """Read the header of every image in `path`."""
    images = read_all(path, stack_axis=stack_axis)
    signatures = {
        roots: _compute_metadata_signature(roots) for roots in set(map(_get_roots, images))
    }
    return [ImageSource(image, *signatures[_get_roots(image)], stack_axis) for image in images]


def get_canonical_path(image: Image) -> Path:
    """Return the file or directory of `image`. That of a multi-file set is its first file."""
    return image.parts[0] if image.parts and not image.path.is_dir() else image.path


def detect_image_format(image: Image) -> str | None:
    """Return the format of `image`, which for a directory of slices is that of its files."""
    return detect_format(image.parts[0] if image.parts and image.path.is_dir() else image.path)


def resolve_directory(path: Path) -> Path:
    """Return the absolute path, with every symbolic link resolved except for the last component."""
    return path.parent.resolve() / path.name


class ContentHashCache:
    """Hashes each input once per run. `recorded_hashes` maps previous signatures to hashes."""

    def __init__(self, recorded_hashes: Mapping[str, str]) -> None:
        self._recorded_hashes = recorded_hashes
        self._computed_hashes: dict[str, str] = {}

    def get_hash(self, source: ImageSource, check_cancelled: Callable[[], object]) -> str:
        if (
            source.byte_count > MAX_ALWAYS_HASHED_BYTES
            and source.signature in self._recorded_hashes
        ):
            return self._recorded_hashes[source.signature]
        if source.signature not in self._computed_hashes:
            content_hash = _compute_content_hash(_get_roots(source.image), check_cancelled)
            source.check_unchanged()
            self._computed_hashes[source.signature] = content_hash
        return self._computed_hashes[source.signature]


def _get_batch_key(image: Image) -> tuple[object, ...]:
    """Return the metadata from which the batch derived its result names and unit."""
    return image.position, image.name, image.calibration.unit


def _get_roots(image: Image) -> tuple[Path, ...]:
    """Return the files and directories of one image. In a plate, that is its Zarr group."""
    if image.position and not image.parts and image.path.is_dir():
        return ((image.path / image.data.array.path).parent,)
    return image.parts or (image.path,)


def _list_files(root: Path) -> Iterator[Path]:
    if not root.is_dir():
        yield root
        return
    for child in sorted(root.iterdir()):
        if not is_system_file(child.name):
            yield from _list_files(child)


def _compute_metadata_signature(roots: tuple[Path, ...]) -> tuple[str, int]:
    """Return a hash of the files' metadata, and their total size.

    The inode and change time reveal a replacement that preserves size and modification time.
    """
    signature = sha256()
    byte_count = 0
    for root in roots:
        try:
            for file in _list_files(root):
                stat = file.stat()
                times = (stat.st_mtime_ns, stat.st_ctime_ns)
                signature.update(ascii((str(file), stat.st_ino, stat.st_size, times)).encode())
                byte_count += stat.st_size
        except OSError as error:
            raise _make_read_error(root, error) from error
    return signature.hexdigest()[:32], byte_count


def _compute_content_hash(roots: tuple[Path, ...], check_cancelled: Callable[[], object]) -> str:
    hashes = []
    for root in roots:
        try:
            for path in _list_files(root):
                content = sha256()
                with path.open("rb") as file:
                    while data := file.read(_READ_BYTES):
                        check_cancelled()
                        content.update(data)
                hashes.append((path.relative_to(root).as_posix(), content.hexdigest()))
        except OSError as error:
            raise _make_read_error(root, error) from error
    return compute_json_hash(hashes)


def _make_read_error(root: Path, error: OSError) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError(
            f"{root.name} was renamed or removed during the batch. Restore it, and run again."
        )
    remedy = "Check its permissions." if isinstance(error, PermissionError) else "Run again."
    return InputError(f"Cannot read {root.name}: {error.strerror or error}. {remedy}")
