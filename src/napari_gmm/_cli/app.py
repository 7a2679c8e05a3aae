"""The commands and their help. Imports of the implementations are lazy, so `--help` is fast."""

import sys
from collections.abc import Sequence
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Group, Parameter
from pydantic import BaseModel

import napari_gmm
from napari_gmm._batch.garbage_collection import reduce_garbage_collection
from napari_gmm._batch.options import BatchOptions
from napari_gmm._cli.execution_options import ExecutionOptions
from napari_gmm._cli.flags import Command, ObjectFlags, add_model_flags
from napari_gmm._errors import InputError
from napari_gmm._settings import LocalGmmSettings, ThresholdSettings
lazy from napari_gmm._cli.commands import apply_model, segment_files
lazy from napari_gmm._cli.demo import run_demo
lazy from napari_gmm._cli.flat_field_command import write_flat_field

EXIT_FAILURE = 1
EXIT_INTERRUPTED = 130
# The settings that may differ between fitting a model and applying it.
APPLY_SETTINGS = ("axes", "spacing", "channel", "background", "frame_interval")

FILES_GROUP = Group("Files", sort_key=0)
SETTINGS_GROUP = Group("Settings", sort_key=1)
BATCH_GROUP = Group("Batch", sort_key=2)
OBJECTS_GROUP = Group("Objects (with --outputs objects or instances)", sort_key=3)
EXECUTION_GROUP = Group("Execution", sort_key=4)

InputsArgument = Annotated[
    list[Path],
    Parameter(
        name="FILE_OR_FOLDER",
        group=FILES_GROUP,
        help="Image files (TIFF, OME-Zarr, CZI, ND2, LIF, NIfTI, DICOM, PNG and others), or "
        "directories of them.",
    ),
]
OutputFlag = Annotated[Path, Parameter(alias="-o", group=FILES_GROUP, help="The output directory.")]
SettingsFlag = Annotated[
    Path | None,
    Parameter(
        group=SETTINGS_GROUP,
        help="A saved settings file. Flags override it, and 'auto' clears a value.",
    ),
]


def format_examples(*lines: str) -> str:
    return "\n".join(["Examples:", *(f"  napari-gmm {line}" for line in lines)])


app = App(
    name="napari-gmm",
    help="Segment noisy, unevenly lit images and stacks, with no training.",
    help_epilogue=format_examples(
        "demo",
        "local-gmm images/ --output results --outputs objects",
        "threshold movie.tif --axes TYX --output results",
        "local-gmm --help",
    ),
    help_format="plaintext",
    version=lambda: str(napari_gmm.__version__),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)


def add_batch_flags(command: Command) -> Command:
    groups: dict[type[BaseModel], Group] = {
        BatchOptions: BATCH_GROUP,
        ObjectFlags: OBJECTS_GROUP,
        ExecutionOptions: EXECUTION_GROUP,
    }
    for model, group in groups.items():
        command = add_model_flags(model, group)(command)
    return command


@app.command(
    sort_key=1,
    help_epilogue=format_examples(
        "local-gmm images/ --output results",
        "local-gmm nuclei.ome.tif -o results --channel 0 --outputs objects --split",
        "local-gmm plate.ome.zarr -o results --settings recipe.json --objects",
        "local-gmm t1.nii.gz -o results --classes 3 --background none --mask brain.nii.gz",
    ),
)
@add_batch_flags
@add_model_flags(LocalGmmSettings, SETTINGS_GROUP)
def local_gmm(
    inputs: InputsArgument, /, *, output: OutputFlag, settings: SettingsFlag = None, **flags: Any
) -> int:
    """Segment images into 2 to 16 classes, and correct their uneven illumination."""
    return segment_files("local_gmm", inputs, output, settings, flags)


@app.command(
    sort_key=2,
    help_epilogue=format_examples(
        "threshold images/ --output results",
        "threshold movie.tif -o results --axes TYX --time smooth --format zarr",
        "threshold frames/ -o results --stack-axis T --frame-interval 30 --objects",
        "threshold day2/ -o results2 --settings results/settings.json",
    ),
)
@add_batch_flags
@add_model_flags(ThresholdSettings, SETTINGS_GROUP)
def threshold(
    inputs: InputsArgument, /, *, output: OutputFlag, settings: SettingsFlag = None, **flags: Any
) -> int:
    """Segment images into two classes, with a threshold estimated from their edge pixels."""
    return segment_files("threshold", inputs, output, settings, flags)


@app.command(
    sort_key=3,
    help_epilogue=format_examples(
        "local-gmm control.tif --output fitted --outputs model",
        "apply fitted/control_model.json treated/ --output results",
        "apply annotated_model.json plate/ --output results --adapt",
    ),
)
@add_batch_flags
@add_model_flags(LocalGmmSettings, SETTINGS_GROUP, field_names=APPLY_SETTINGS)
def apply(
    model: Annotated[Path, Parameter(group=FILES_GROUP, help="A saved model file.")],
    inputs: InputsArgument,
    /,
    *,
    output: OutputFlag,
    adapt: Annotated[
        bool,
        Parameter(
            group=BATCH_GROUP, negative=(), help=BatchOptions.model_fields["adapt"].description
        ),
    ] = False,
    **flags: Any,
) -> int:
    """Label images with a previously fitted model."""
    return apply_model(model, inputs, output, flags | {"adapt": adapt})


@app.command(
    sort_key=4,
    help_epilogue=format_examples(
        "flat-field images/ --output flat.tif",
        "local-gmm images/ --output results --flat-field flat.tif --dark-field 100",
    ),
)
@add_model_flags(ExecutionOptions, EXECUTION_GROUP, field_names=("threads", "quiet"))
@add_model_flags(BatchOptions, FILES_GROUP, field_names=("recursive", "overwrite"))
@add_model_flags(LocalGmmSettings, SETTINGS_GROUP, field_names=("axes",))
def flat_field(
    inputs: InputsArgument,
    /,
    *,
    output: Annotated[
        Path,
        Parameter(alias="-o", group=FILES_GROUP, help="The file to write: TIFF, Zarr or NIfTI."),
    ],
    mask: Annotated[
        Path | None, Parameter(group=FILES_GROUP, help="An image of the pixels to use.")
    ] = None,
    dark_field: Annotated[
        str | None,
        Parameter(
            group=FILES_GROUP,
            metavar="NUMBER|PATH",
            help="The signal without light. By default a constant is estimated.",
        ),
    ] = None,
    **flags: Any,
) -> int:
    """Estimate the illumination that many frames or files share."""
    flags |= {"mask": mask, "dark_field": dark_field}
    return write_flat_field(inputs, output, flags.get("axes"), flags)


@app.command(sort_key=5, help_epilogue=format_examples("demo", "demo --output demo-results"))
def demo(
    *,
    output: Annotated[
        Path | None, Parameter(alias="-o", help="The output directory. No window is opened.")
    ] = None,
) -> int:
    """Open napari with a sample segmented or, with no display, write the results to disk."""
    run_demo(output)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line. Return the exit status, which is 0 only if every image succeeded."""
    if arguments is None:  # otherwise the process belongs to the caller
        reduce_garbage_collection()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):  # its encoding may lack characters of a file name
            stream.reconfigure(errors="backslashreplace")
    try:
        return app(arguments) or 0
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return EXIT_FAILURE
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to finish.", file=sys.stderr)
        return EXIT_INTERRUPTED
