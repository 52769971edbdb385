import io
import os
import struct
import subprocess
import sys
import zlib
from random import Random

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps, TiffImagePlugin

from relscene.errors import ImageError
from relscene.formats import image as image_module
from relscene.formats import image_bands
from relscene.formats.image import (
    ImageHeader,
    apply_exif_orientation,
    load_image,
    read_header,
)
from relscene.formats.image_files import IMAGE_SUFFIXES

TOLERANCE = 2  # mean difference of two decodings of one image, in levels out of 255


def make_gradient(width=96, height=64):
    """Return a gradient with a bright corner, so that every rotation and flip differs."""
    x, y = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, height))
    pixels = np.dstack([40 + 180 * x, 40 + 180 * y, 220 - 180 * x * y])
    pixels[: height // 4, : width // 3] += 30
    return Image.fromarray(pixels.astype(np.uint8))


def make_noise(mode):
    pixels = np.random.default_rng(0).integers(0, 256, (45, 60, 4), dtype=np.uint8)
    pixels[15:30] = np.asarray(
        make_gradient(60, 15).convert("RGBA")
    )  # these rows get other PNG filters
    return Image.fromarray(pixels if "A" in mode else pixels[..., :3]).convert(mode)


def encode_image(image, format, **options):
    if format == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def make_exif(orientation):
    data = Image.Exif()
    data[ExifTags.Base.Orientation] = orientation
    return data.tobytes()


def build_png(width, height, compressed, *, depth=8, color_type=2, extra_chunks=()):
    """Assemble a PNG, for sizes and depths that Pillow cannot write cheaply."""
    header = struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0)
    chunks = [b"IHDR" + header, *extra_chunks, *(b"IDAT" + piece for piece in compressed), b"IEND"]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def make_jpeg_with_declared_size(width, height, **options):
    data = encode_image(make_gradient(96, 64), "JPEG", **options)
    return data.replace(struct.pack(">BHH", 8, 64, 96), struct.pack(">BHH", 8, height, width), 1)


def compute_difference(a, b):
    assert a.size == b.size
    return np.abs(np.asarray(a, dtype=float) - np.asarray(b, dtype=float)).mean()


@pytest.fixture
def force_streaming(monkeypatch):
    """Decode the small test images like is_streamed ones, in many bands."""
    monkeypatch.setattr(image_bands, "_STREAMING_THRESHOLD_PIXELS", 100)
    monkeypatch.setattr(image_bands, "_BAND_PIXELS", 500)


def generate_sources(path):
    with Image.open(path) as opened:
        yield from (path, str(path), path.read_bytes(), opened, np.asarray(opened))


def test_all_source_types_give_equal_pixels(tmp_path):
    make_gradient().save(path := tmp_path / "照片 'a'.JPG", "JPEG")
    first, *others = map(load_image, generate_sources(path))
    assert (first.width, first.height, first.pixels.mode) == (96, 64, "RGB")
    assert others == [first] * 4


def test_downscaled_sources_agree_within_tolerance(tmp_path):
    make_gradient(960, 600).save(path := tmp_path / "a.jpg")
    decoded_images = [load_image(source, detail=100) for source in generate_sources(path)]
    for decoded in decoded_images:
        assert (decoded.width, decoded.height) == (960, 600)
        assert 100 <= decoded.pixels.height < 200
        assert (
            compute_difference(*(p.pixels.resize((80, 50)) for p in (decoded, decoded_images[0])))
            < TOLERANCE
        )


def test_input_image_is_neither_modified_nor_shared():
    original = Image.open(io.BytesIO(encode_image(make_gradient(), "JPEG")))
    load_image(original, detail=8)
    load_image(original).pixels.paste("black", (0, 0, 96, 64))
    assert compute_difference(original, make_gradient()) < TOLERANCE


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs paths for pipes")
def test_pipe_is_read():
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "wb") as pipe:
        pipe.write(encode_image(make_gradient(8, 8), "PNG"))
    with open(read_descriptor, "rb"):
        assert load_image(f"/dev/fd/{read_descriptor}").pixels == make_gradient(8, 8)


@pytest.mark.parametrize(
    "format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "JPEG2000", "AVIF", "HEIF"]
)
def test_formats(format):
    data = encode_image(make_gradient(), format, quality=95 if format != "TIFF" else None)
    assert compute_difference(load_image(data).pixels, make_gradient()) < TOLERANCE


def test_animation_gives_first_frame():
    red, blue = (Image.new("RGB", (4, 4), color) for color in ("red", "blue"))
    assert load_image(encode_image(red, "GIF", save_all=True, append_images=[blue])).pixels == red


def test_missing_heic_decoder_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match="pip install pillow-heif"):
        load_image(b"\0\0\0\x18ftypheic" + bytes(20))


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation(format, orientation):
    stored = make_gradient()
    stored.info["exif"] = make_exif(orientation)
    upright = ImageOps.exif_transpose(stored)
    data = encode_image(make_gradient(), format, exif=make_exif(orientation))
    opened = Image.open(io.BytesIO(data))
    assert read_header(data) == ImageHeader(*upright.size, orientation % 9 or 1)
    for source in (data, opened, opened):  # the second time, it is already decoded
        decoded = load_image(source)
        assert (decoded.width, decoded.height) == upright.size
        assert compute_difference(decoded.pixels, upright) < TOLERANCE
        assert load_image(decoded.pixels) == decoded


@pytest.mark.parametrize("format", ["HEIF", "AVIF"])
def test_container_rotation_is_applied_once(format):
    decoded = load_image(encode_image(make_gradient(), format, exif=make_exif(6), quality=95))
    assert (decoded.width, decoded.height) == (64, 96)
    assert compute_difference(decoded.pixels, make_gradient().rotate(-90, expand=True)) < TOLERANCE


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_is_ignored(format):
    data = encode_image(make_gradient(), format, exif=b"Exif\0\0nonsense")
    assert compute_difference(load_image(data).pixels, make_gradient()) < TOLERANCE


@pytest.mark.parametrize("orientation", range(1, 9))
def test_box_transform_matches_pixel_transform(orientation):
    stored = Image.new("RGB", (40, 30))
    stored.paste("white", box := (3, 5, 13, 9))
    data = encode_image(stored, "PNG", exif=make_exif(orientation))
    (upright_box,) = apply_exif_orientation(np.array([box], dtype=float), read_header(data))
    assert tuple(upright_box) == load_image(data).pixels.getbbox()


@pytest.mark.parametrize(
    ("mode", "format"),
    [("1", "PNG"), ("L", "JPEG"), ("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("F", "TIFF")],
)
def test_color_modes(mode, format):
    image = make_gradient().convert(mode)
    assert (
        compute_difference(load_image(encode_image(image, format)).pixels, image.convert("RGB"))
        < TOLERANCE
    )


def test_profile_of_another_color_space_is_ignored():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = encode_image(make_gradient().convert("CMYK"), "TIFF", icc_profile=profile)
    assert load_image(data).pixels == make_gradient()


def test_transparency_is_composited_on_white():
    layer = np.array([[[9, 9, 9, 0], [0, 0, 0, 128], [9, 9, 9, 255]]], dtype=np.uint8)
    image = Image.fromarray(layer)
    for source in (layer, *(encode_image(i, "PNG") for i in (image, image.convert("LA")))):
        assert np.asarray(load_image(source).pixels)[0, :, 0].tolist() == [255, 127, 9]
    palette = encode_image(Image.new("P", (1, 1)), "PNG", transparency=0)
    assert load_image(palette).pixels.getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_samples_are_scaled(format):
    gray = make_gradient().convert("L")
    sixteen_bit = Image.fromarray(np.asarray(gray).astype(np.uint16) * 257)
    assert load_image(encode_image(sixteen_bit, format)).pixels == gray.convert("RGB")


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 1 / 255), ("f8", 1), ("i8", 1), ("u2", 257), (">u2", 257)]
)
def test_array_dtypes(dtype, scale):
    array = (np.asarray(make_gradient(), dtype=float) * scale).astype(dtype)
    assert load_image(array).pixels == make_gradient()


def test_arrays_are_rgb_or_gray():
    bgr = np.array([[[0, 0, 255]]], dtype=np.uint8)
    assert load_image(bgr[..., ::-1]).pixels.getpixel((0, 0)) == (255, 0, 0)
    for shape in ((2, 5), (2, 5, 1)):
        assert load_image(np.ones(shape, bool)).pixels == Image.new("RGB", (5, 2), "white")


@pytest.mark.parametrize(
    ("size", "reduced"),
    [((1, 1), (1, 1)), ((800, 100), (800, 100)), ((8000, 100), (800, 10)), ((1, 4000), (1, 800))],
)
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_extreme_aspect_ratios(format, size, reduced):
    decoded = load_image(encode_image(Image.new("RGB", size), format), detail=100)
    assert (decoded.width, decoded.height) == size
    assert all(
        low <= side < 2 * low for side, low in zip(decoded.pixels.size, reduced, strict=True)
    )


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        *((mode, "PNG", {"exif": make_exif(6)}) for mode in ("RGB", "RGBA", "LA", "P")),
        *((mode, "TIFF", {"exif": make_exif(6)}) for mode in ("RGB", "1", "P", "CMYK")),
        *(
            ("RGB", "TIFF", {"compression": compression, "strip_size": 1300})
            for compression in ("tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg")
        ),
        ("RGBA", "TIFF", {"compression": "tiff_lzw", "strip_size": 500, "tiffinfo": {317: 2}}),
        ("RGB", "TIFF", {"compression": "tiff_lzw"}),
        ("RGB", "TIFF", {"big_tiff": True}),
        ("RGB", "BMP", {}),
    ],
)
def test_streamed_decoding_equals_full_decoding(request, mode, format, options):
    data = encode_image(make_noise(mode), format, **options)
    expected, reduced = load_image(data), load_image(data, detail=9)
    request.getfixturevalue("force_streaming")
    assert load_image(data) == expected
    assert compute_difference(load_image(data, detail=9).pixels, reduced.pixels) < 0.5


def test_streamed_sixteen_bit_png_with_every_filter(force_streaming):
    rows = np.random.default_rng(0).integers(0, 256, (50, 1 + 40 * 6), dtype=np.uint8)
    rows[:, 0] %= 5
    compressed = zlib.compress(rows.tobytes())
    data = build_png(40, 50, [compressed[:1000], b"", compressed[1000:]], depth=16)
    assert load_image(data).pixels.tobytes() == Image.open(io.BytesIO(data)).tobytes()


def test_array_bands_share_one_scale(force_streaming):
    array = np.ones((60, 60))
    array[-1] = 200
    assert load_image(array).pixels.getextrema() == ((1, 200),) * 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_200_megapixels_decode_in_bounded_memory(tmp_path):
    width, height = 16320, 12240
    # After a full flush a compressed block is independent, so one can be repeated.
    compressor, rows = zlib.compressobj(1), (b"\0" + b"\x80" * 3 * width) * 120
    first, later = (
        compressor.compress(rows) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    (tmp_path / "a.png").write_bytes(
        build_png(width, height, [first, *[later] * (height // 120 - 1)])
    )
    Image.new("L", (width, height), 128).save(tmp_path / "a.jpg")
    script = """
import pathlib, sys
from relscene.formats.image import load_image
for path in sys.argv[1:]:
    decoded = load_image(path, detail=700)
    print(decoded.width, decoded.height, *decoded.pixels.getextrema()[0])
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    command = [sys.executable, "-W", "error", "-c", script, *tmp_path.iterdir()]
    *decoded_images, peak_kilobytes = subprocess.check_output(command, text=True).splitlines()
    assert decoded_images == ["16320 12240 128 128"] * 2
    assert int(peak_kilobytes) < 300_000


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        (lambda: build_png(20000, 20000, [b"no pixels"]), 300),
        (lambda: make_jpeg_with_declared_size(20000, 20000), 300),
        (lambda: make_jpeg_with_declared_size(16000, 16000, progressive=True), 213),
        (lambda: make_jpeg_with_declared_size(16000, 8000, progressive=True, subsampling=0), 106),
        (lambda: b"P6 16000 16000 255 ", 128),
        (lambda: np.broadcast_to(np.uint8(0), (20000, 20000, 3)), 300),
    ],
)
def test_oversized_image_is_rejected_from_header(source, limit):
    pillow_limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(ImageError, match=f"0 pixels exceeds the limit of {limit} megapixels"):
        load_image(source())
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "the file is empty"),
        (b"a shopping list", "not an image; expected JPEG, PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
    ],
)
def test_errors_name_the_file(tmp_path, content, message):
    path = tmp_path / "holiday.jpg"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ImageError, match=rf"holiday\.jpg: .*{message}"):
        load_image(path)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "expected a path, bytes, a PIL image or an RGB array, got NoneType"),
        (np.zeros((3, 8, 8)), r"shape \(height, width, 3\), not \(3, 8, 8\)"),
        (np.zeros((0, 8, 3)), "empty image"),
        (np.full((2, 2, 3), -2.0), "from 0 to 1 or from 0 to 255, not from -2.0"),
        (np.full((2, 2, 3), np.nan), "not from nan"),
        (np.full((2, 2), "a"), "must be numbers"),
    ],
)
def test_invalid_sources_are_rejected(source, message):
    with pytest.raises(ImageError, match=message):
        load_image(source)


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "HEIF"])
def test_truncated_file_is_rejected(request, format, is_streamed):
    if is_streamed:
        request.getfixturevalue("force_streaming")
    data = encode_image(make_noise("RGB"), format)
    for fraction in (0.01, 0.5, 0.9):
        with pytest.raises(ImageError, match="damaged"):
            load_image(data[: int(len(data) * fraction)])


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_corrupted_bytes_give_image_or_image_error(format):
    rng, valid_data, error_count = (
        Random(0),
        encode_image(make_gradient(24, 16), format, exif=make_exif(6)),
        0,
    )
    for _ in range(100):
        data = bytearray(valid_data)
        data[rng.randrange(min(200, len(data)))] = rng.randrange(256)
        try:
            assert load_image(data, detail=16).pixels.mode == "RGB"
        except ImageError:
            error_count += 1
    assert error_count


def test_every_suffix_of_a_supported_format_is_listed():
    pytest.importorskip("pillow_heif").register_heif_opener()
    formats = {*image_module._FORMATS, "HEIF", "MPO"}
    suffixes = {s for s, format in Image.registered_extensions().items() if format in formats}
    assert suffixes == IMAGE_SUFFIXES


@pytest.mark.parametrize("is_streamed", [False, True])
def test_twelve_bit_tiff_uses_full_range(request, is_streamed):
    if is_streamed:
        request.getfixturevalue("force_streaming")
    tags = TiffImagePlugin.ImageFileDirectory_v2(prefix=b"II")
    tags.update({256: 30, 257: 40, 258: 12, 259: 1, 262: 1, 273: 0, 277: 1, 278: 40, 279: 1800})
    tags.save(buffer := io.BytesIO())
    pixels = load_image(buffer.getvalue() + bytes.fromhex("800fff") * 600).pixels
    assert pixels.getextrema()[0] == (128, 255)


@pytest.mark.parametrize(("color_type", "channel_count"), [(0, 1), (2, 3)])
def test_sixteen_bit_png_color_key_is_transparent(color_type, channel_count):
    key, other = b"\x12\x34" * channel_count, b"\x34\x00" * channel_count
    options = {"depth": 16, "color_type": color_type, "extra_chunks": [b"tRNS" + key]}
    data = build_png(2, 1, [zlib.compress(b"\0" + key + other)], **options)
    assert np.asarray(load_image(data).pixels)[0, :, 0].tolist() == [255, 0x34]


def make_linear_profile(color_space):
    """Return an ICC profile with gamma 1, by editing the tone curves of sRGB."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    start = profile.index(b"para")
    profile = profile[:start] + struct.pack(">4sIIH", b"curv", 0, 1, 256) + profile[start + 14 :]
    if color_space == "GRAY":
        profile = profile.replace(b"RGB ", b"GRAY", 1).replace(b"rTRC", b"kTRC")
    return profile


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGB", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("L", "PNG"), ("RGB", "TIFF")],
)
def test_icc_profile_is_converted_to_srgb(mode, format):
    image = Image.new("RGB", (8, 8), (51, 51, 51)).convert(mode)
    profile = make_linear_profile("GRAY" if mode == "L" else "RGB")
    pixels = load_image(encode_image(image, format, icc_profile=profile)).pixels
    assert pixels.getpixel((0, 0)) == pytest.approx((124, 124, 124), abs=1)


def test_srgb_or_damaged_profile_leaves_pixels_unchanged():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (srgb, srgb[:200], b"damaged"):
        data = encode_image(make_gradient(), "PNG", icc_profile=profile)
        assert load_image(data).pixels == make_gradient()
