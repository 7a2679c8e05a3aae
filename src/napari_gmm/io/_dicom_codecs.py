"""A pydicom plugin that decodes lossless JPEG and JPEG-LS, which scanners often write.

pydicom's own plugins for these need further packages, whereas imagecodecs is installed anyway.
`DECODER_DEPENDENCIES` and `is_available` are the interface that pydicom expects.
"""

from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder

_JPEG_LS_SYNTAXES = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
DECODER_DEPENDENCIES = dict.fromkeys(
    (uid.JPEGLossless, uid.JPEGLosslessSV1, *_JPEG_LS_SYNTAXES), ("imagecodecs",)
)


def is_available(transfer_syntax: str) -> bool:
    return transfer_syntax in DECODER_DEPENDENCIES


def decode_frame(encoded: bytes, runner: Any) -> bytes:
    """Return the little-endian samples of one frame, interleaved."""
    if runner.transfer_syntax in _JPEG_LS_SYNTAXES:
        values = imagecodecs.jpegls_decode(encoded)
    else:
        values = imagecodecs.jpeg8_decode(encoded)
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", 0)
    return values.astype(f"<u{runner.bits_allocated // 8}").tobytes()


def register_plugin() -> None:
    for transfer_syntax in DECODER_DEPENDENCIES:
        get_decoder(transfer_syntax).add_plugin("napari-gmm", (__name__, decode_frame.__name__))
