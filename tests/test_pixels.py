"""An unusual file gives the pixels of its 8-bit twin, or the true reason why not."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

import sffda
from sffda.data.images import decode
from sffda.data.storage import UnreadableImage
from tests.shapes import SHAPES
from tests.test_data import stored

GREY = np.tile(np.linspace(0, 255, 16).round(), (16, 1))
COLOUR = np.dstack([GREY, GREY.T, GREY[:, ::-1]])


def tiff(bands, photometric, extra=()):
    """In layouts that Pillow does not write."""
    height, width, count = bands.shape
    data = bands.tobytes()
    tags = {256: [width], 257: [height], 258: [bands.itemsize * 8] * count, 259: [1], 262: [photometric], 273: [8]}
    tags |= {277: [count], 278: [height], 279: [len(data)], 339: [1 + (bands.dtype.kind == "i")] * count}
    tags |= {338: list(extra)} if extra else {}
    entries = b""
    for tag, values in sorted(tags.items()):
        packed = struct.pack(f"<{len(values)}H", *values)
        entries += struct.pack(
            "<HHI4s", tag, 3, len(values), struct.pack("<I", 8 + len(data)) if packed[4:] else packed
        )
        data += packed
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return {"bytes": b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory}


def with_holes(value):
    return np.where(GREY == 0, value, GREY).astype("f4")


def drawing(colour):
    image = Image.new("RGBA", (16, 16), colour)
    image.putalpha(Image.fromarray(GREY.astype("u1")))
    return stored(image)


TWINS = {
    "8 bits in 16": (stored(Image.fromarray(GREY.astype("u2"))), GREY, 0),
    "12 bits in 16": (stored(Image.fromarray(GREY.astype("u2") * 16)), GREY, 1),
    "dark 16 bits": (stored(Image.fromarray(GREY.astype("u2") * 128)), GREY / 2, 1),
    "12-bit colour": (tiff(COLOUR.astype("u2") * 16, 2), COLOUR, 16),
    "floats to 1": (stored(Image.fromarray(GREY.astype("f4") / 255), "TIFF"), GREY, 0),
    "floats to 255": (stored(Image.fromarray(GREY.astype("f4")), "TIFF"), GREY, 0),
    "floats with NaN": (stored(Image.fromarray(with_holes(np.nan)), "TIFF"), GREY, 0),
    "floats with no data": (stored(Image.fromarray(with_holes(-9999)), "TIFF"), GREY, 0),
    "signed CT": (tiff((GREY[..., None] * 8 - 1024).astype("i2"), 1), GREY, 0),
    "white is zero": (tiff(GREY[..., None].astype("u2") * 257, 0), 255 - GREY, 0),
    "infrared band": (tiff(np.dstack([COLOUR, GREY / 25]).astype("u1"), 2), COLOUR, 0),
    "true alpha": (tiff(np.dstack([0 * COLOUR, GREY]).astype("u1"), 2, [2]), 255 - GREY, 0),
    "black drawing": (drawing("black"), 255 - GREY, 0),
    "white drawing": (drawing("white"), GREY, 0),
    "unreadable EXIF": (stored(Image.fromarray(GREY.astype("u1")), exif=b"Exif\0\0nothing"), GREY, 0),
}


@pytest.mark.parametrize("name", TWINS)
def test_an_image_reads_as_its_twin(name):
    image, twin, tolerance = TWINS[name]
    assert np.abs(np.asarray(decode(image, 224)) - np.atleast_3d(twin)).max() <= tolerance


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_undone_as_pillow_does_it(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = stored(Image.fromarray(COLOUR[:8].astype("u1")), kind, exif=exif)
    assert np.array_equal(decode(image, 224), ImageOps.exif_transpose(Image.open(io.BytesIO(image["bytes"]))))


def test_a_mistyped_exif_tag_does_not_stop_a_photo_from_being_turned():
    entries = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHII", 282, 10, 1, 38)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4) + struct.pack("<ii", -1, 0)
    assert decode(stored(Image.new("RGB", (40, 30)), "JPEG", exif=exif), 224).size == (30, 40)


def test_a_multispectral_tiff_is_skipped_for_its_bands():
    with pytest.raises(UnreadableImage, match="other bands"):
        decode(tiff(np.ones((8, 8, 13), "u2"), 1, [0] * 12), 224)


def test_a_blank_image_is_named_by_every_run(clip, photos, tmp_path, caplog):
    Image.new("I;16", (32, 32), 7).save(tmp_path / "flat.png")
    Image.open(photos / "cross/001.png").save(tmp_path / "cross.png")
    for _ in range(2):
        result = sffda.adapt(tmp_path, model=clip, classes=SHAPES)
        assert result.metrics["blank"] == ["flat.png"] and "'flat.png'" in result.summary()
    caplog.clear()
    sffda.predict(result.model, tmp_path)
    assert "blank, all of one colour: 'flat.png'" in caplog.text
