"""Outputs that are written block by block to a staging directory, and published when complete.

The writer module of each format has `get_stored_axis_order(array_spec, path)`. Those of TIFF and
NIfTI have `write_file(path, array_spec, strips)`; a Zarr store is its own staged array.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
lazy import zarr

from napari_gmm._errors import InputError
from napari_gmm._execution.scheduler import ProgressCallback
from napari_gmm._execution.shared_directory import DirectoryProbe, create_probe
from napari_gmm._utils.filesystem import compute_path_signature
from napari_gmm._utils.memory_errors import report_memory_errors
from napari_gmm._utils.package_version import get_package_version
from napari_gmm.io import _staging
from napari_gmm.io._array_spec import ArraySpec, AxisOrder, iterate_strips
from napari_gmm.io._checkpoint_log import CheckpointLog
from napari_gmm.io._formats import load_format_module, split_suffix
from napari_gmm.io._lazy_arrays import Region, rearrange_axes
from napari_gmm.io._publication import (
    MANIFEST_FILE,
    PathSignatures,
    check_destinations_unchanged,
    publish_outputs,
    roll_back_publication,
)
lazy from napari_gmm._execution.block_grid import Block, OutputLayout
lazy from napari_gmm._execution.block_source import BlockSource
lazy from napari_gmm._execution.stream import StreamOptions
lazy from napari_gmm.io._zarr_writer import (
    compute_aligned_chunks,
    create_level,
    finalize_store,
    reopen_base_level,
)

# Smaller TIFF and NIfTI outputs are staged in memory: recomputing costs less than resuming.
MAX_IN_MEMORY_BYTES = 128 * 2**20

_LAYOUT_FILE = "layout"
_CHECKPOINT_FILE = "journal"

type StagedArray = np.ndarray | zarr.Array


@dataclass(frozen=True)
class OutputFileSpec:
    """One file to write. `block_shape` is that of one write, in the axis order of `array_spec`."""

    path: Path
    array_spec: ArraySpec
    block_shape: tuple[int, ...]


@dataclass(frozen=True)
class _StagedBlockWriter:
    """Writes blocks to the staged arrays, from any thread or process: no two share a chunk."""

    staged_arrays: Mapping[str, StagedArray]
    axis_orders: Mapping[str, AxisOrder]
    layouts: Mapping[str, OutputLayout]

    def write_block(self, block: Block, arrays: Mapping[str, np.ndarray]) -> None:
        for name, values in arrays.items():
            region = self.layouts[name].key(block)
            _write_region(self.staged_arrays[name], self.axis_orders[name], region, values)

    def write_local_block(
        self, block: Block, arrays: Mapping[str, np.ndarray]
    ) -> Mapping[str, np.ndarray]:
        """Write the block in its task, and return no arrays for the client to write."""
        self.write_block(block, arrays)
        return {}

    def write_block_if_shared(
        self, probe: DirectoryProbe, block: Block, arrays: Mapping[str, np.ndarray]
    ) -> Mapping[str, np.ndarray]:
        """Return the arrays that the client must write, because this worker cannot."""
        return self.write_local_block(block, arrays) if probe.is_shared() else arrays


def _reorder_values[T](values: tuple[T, ...], axis_order: AxisOrder, default: T) -> tuple[T, ...]:
    return tuple(default if index is None else values[index] for index in axis_order)


def _write_region(
    staged_array: StagedArray, axis_order: AxisOrder, region: Region, values: np.ndarray
) -> None:
    stored_region = _reorder_values(region, axis_order, slice(0, 1))
    staged_array[stored_region] = rearrange_axes(values, axis_order)


class StagedOutput:
    """The arrays of one save. `signatures` are those of the destinations at their validation.

    `store_paths` holds the staged Zarr store of each output. With the suffix of the output, it is
    the staged file.
    """

    def __init__(
        self,
        output_format: str,
        file_specs: Mapping[str, OutputFileSpec],
        directory: Path,
        store_paths: Mapping[str, Path],
        signatures: PathSignatures,
    ) -> None:
        self._output_format = output_format
        self._file_specs = file_specs
        self._directory = directory
        self._signatures = signatures
        self._store_paths = store_paths
        self._writer = load_format_module(output_format, "writer")
        self._axis_orders: dict[str, AxisOrder] = {
            name: self._writer.get_stored_axis_order(spec.array_spec, spec.path)
            for name, spec in file_specs.items()
        }
        self._stored_specs = {
            name: spec.array_spec.reorder_axes(self._axis_orders[name])
            for name, spec in file_specs.items()
        }
        self.checkpoint_log: CheckpointLog | None = None
        self._arrays: Mapping[str, StagedArray]
        if _is_staged_in_memory(output_format, file_specs):
            self._arrays = {
                name: np.empty(spec.shape, spec.dtype) for name, spec in self._stored_specs.items()
            }
        else:
            self._arrays = self._open_stores()
            self.checkpoint_log = CheckpointLog(directory / _CHECKPOINT_FILE)

    def _open_stores(self) -> dict[str, zarr.Array]:
        """Reopen the stores of an interrupted save that has the same layout, or create new ones."""
        chunk_shapes = {}
        for name, spec in self._file_specs.items():
            block_shape = _reorder_values(spec.block_shape, self._axis_orders[name], 1)
            chunk_shapes[name] = compute_aligned_chunks(self._stored_specs[name], block_shape)
        layout = [get_package_version(), self._stored_specs, chunk_shapes, self._axis_orders]
        layout_bytes = repr(layout).encode()
        layout_path = self._directory / _LAYOUT_FILE
        if layout_path.exists() and layout_path.read_bytes() == layout_bytes:
            return {name: reopen_base_level(path) for name, path in self._store_paths.items()}
        _clear_directory(self._directory)
        arrays = {
            name: create_level(path, 0, self._stored_specs[name], chunk_shapes[name])
            for name, path in self._store_paths.items()
        }
        layout_path.write_bytes(layout_bytes)
        return arrays

    def write_region(self, name: str, region: Region, values: np.ndarray) -> None:
        """Write `values` to `region` of the output `name`, both in the axis order of its spec."""
        _write_region(self._arrays[name], self._axis_orders[name], region, values)

    def write_result(
        self,
        result: BlockSource,
        layouts: Mapping[str, OutputLayout],
        progress: ProgressCallback | None,
        cancel: Event | None,
    ) -> None:
        """Write the outputs of `result`. A task that can access the arrays writes its block."""
        writer = _StagedBlockWriter(self._arrays, self._axis_orders, layouts)
        with ExitStack() as stack:
            transform: Callable[..., Any] = writer.write_local_block
            if is_on_disk := self.checkpoint_log is not None:
                probe = stack.enter_context(create_probe(self._directory))
                transform = partial(writer.write_block_if_shared, probe)
            options = StreamOptions(
                tuple(layouts),
                writer.write_block,
                transform=transform,
                can_transform_remotely=is_on_disk,
                checkpoints=self.checkpoint_log,
                progress=progress,
                cancel=cancel,
            )
            result.run_stream(options)

    def publish_files(
        self, get_model_json: Callable[[], str | None], report_progress: Callable[[], None]
    ) -> None:
        """Build every file, then move them all to their destinations."""
        staged_paths = {
            spec.path: self._build_file(name, get_model_json, report_progress)
            for name, spec in self._file_specs.items()
        }
        # zarr recreates a removed directory, and reads the chunks that were in it as zeros.
        if self.checkpoint_log is not None and not (self._directory / _LAYOUT_FILE).exists():
            raise InputError(
                f"The staging directory {self._directory} was removed during the save. Save again."
            )
        check_destinations_unchanged(self._signatures)
        if self.checkpoint_log is not None:
            _staging.remove_path(self._directory / _LAYOUT_FILE)  # the save is no longer resumable
        publish_outputs(staged_paths, self._signatures, self._directory)

    def _build_file(
        self,
        name: str,
        get_model_json: Callable[[], str | None],
        report_progress: Callable[[], None],
    ) -> Path:
        store_path = self._store_paths[name]
        if self._output_format == "zarr":
            finalize_store(store_path, self._stored_specs[name], get_model_json(), report_progress)
            return store_path

        def iterate_strips_with_progress() -> Iterator[np.ndarray]:
            for strip in iterate_strips(self._arrays[name]):
                report_progress()
                yield strip

        _, suffix = split_suffix(self._file_specs[name].path)
        file_path = store_path.with_suffix(suffix)
        self._writer.write_file(file_path, self._stored_specs[name], iterate_strips_with_progress())
        return file_path


@contextmanager
def stage_output(
    output_format: str,
    file_specs: Mapping[str, OutputFileSpec],
    check_destinations: Callable[[], None],
) -> Iterator[StagedOutput]:
    """Yield a `StagedOutput`, while no other run can save to the same first path."""
    paths = [spec.path for spec in file_specs.values()]
    first_path = paths[0]
    directory = first_path.with_name(f".{_staging.hash_name(first_path)}.partial")
    is_in_memory = _is_staged_in_memory(output_format, file_specs)
    with (
        _staging.report_write_errors(first_path),
        report_memory_errors(f"save {first_path.name}"),
        ExitStack() as stack,
    ):
        first_path.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(
            _staging.hold_temporary_lock(directory.with_suffix(".lock"), first_path)
        )
        # Creating and removing a directory can take longer than writing a small file.
        has_directory = (
            not is_in_memory or len(paths) > 1 or directory.exists() or first_path.is_dir()
        )
        if has_directory:
            stack.enter_context(_use_staging_directory(directory))
            store_paths = [directory.resolve() / str(index) for index in range(len(paths))]
        else:
            store_paths = [directory.with_name(f"{directory.name}.0")]
            staged_file = store_paths[0].with_suffix(split_suffix(first_path)[1])
            staged_file.unlink(missing_ok=True)  # after a kill, it may be a link to `first_path`
            stack.callback(_remove_if_possible, staged_file)
        signatures = {path: compute_path_signature(path) for path in paths}
        check_destinations()
        if has_directory and is_in_memory:
            _clear_directory(directory)
        store_path_by_name = dict(zip(file_specs, store_paths, strict=True))
        yield StagedOutput(output_format, file_specs, directory, store_path_by_name, signatures)


def _is_staged_in_memory(output_format: str, file_specs: Mapping[str, OutputFileSpec]) -> bool:
    total_bytes = sum(spec.array_spec.nbytes for spec in file_specs.values())
    return output_format != "zarr" and total_bytes <= MAX_IN_MEMORY_BYTES


@contextmanager
def _use_staging_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and keep it afterwards only if a later save can resume from it."""
    directory.mkdir(exist_ok=True)
    try:
        roll_back_publication(directory)
        yield
    finally:
        if not _has_recoverable_state(directory):
            with suppress(OSError):
                _clear_directory(directory)
                directory.rmdir()


def _remove_if_possible(path: Path) -> None:
    with suppress(OSError):
        _staging.remove_path(path)


def _has_recoverable_state(directory: Path) -> bool:
    """Return whether `directory` holds blocks to resume from, or replaced files to restore."""
    is_resumable = all((directory / name).exists() for name in (_LAYOUT_FILE, _CHECKPOINT_FILE))
    return is_resumable or (directory / MANIFEST_FILE).exists()


def _clear_directory(directory: Path) -> None:
    """Remove all entries. The layout file goes first: it marks the stores as valid."""
    for path in (directory / _LAYOUT_FILE, *directory.iterdir()):
        _staging.remove_path(path)
