"""Camera translation, changed regions and cuts, estimated from thumbnails of sampled frames."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from relscene.structures.boxes import Floats, Mask, area, intersection

_THUMBNAIL_SIDE, _BLUR_RADIUS = 256, 1  # pixels
_KEYFRAME_INTERVAL = 0.5  # seconds; at a high rate, slow motion shows only over several samples
_MIN_PIXEL_CHANGE = 16  # of 255, in any channel
_MAX_STATIC_FRACTION = 0.02  # of a box's pixels that changed
_MIN_VISIBLE_FRACTION = 0.3  # of a box's area
_MIN_CUT_FRACTION, _MIN_CUT_HISTOGRAM_DISTANCE = 0.5, 0.25


class Motion(NamedTuple):
    """The difference of a frame from the previous sample."""

    size: tuple[int, int]  # of the frame
    shift: Floats  # (4,): added to a box of the previous sample, it follows the camera
    change_mask: Mask | None  # at thumbnail size, after alignment; None in a shot's first frame

    @property
    def is_cut(self) -> bool:
        return self.change_mask is None

    def is_static(self, box: Floats) -> bool:
        """Return whether ``box`` is in view, and its pixels moved only with the camera."""
        visible_area = intersection(box, np.array([0, 0, *self.size]))
        if self.change_mask is None or visible_area <= _MIN_VISIBLE_FRACTION * area(box):
            return False
        corners = (box.reshape(2, 2) / self.size).clip(0, 1) * self.change_mask.shape[::-1]
        (left, top), (right, bottom) = corners[0].astype(int), np.ceil(corners[1]).astype(int)
        return bool(self.change_mask[top:bottom, left:right].mean() <= _MAX_STATIC_FRACTION)


class _Keyframe(NamedTuple):
    time: float
    size: tuple[int, int]
    thumbnail: Image.Image


class MotionEstimator:
    """Compares each frame with a keyframe: an earlier sample of the same shot."""

    def __init__(self) -> None:
        self._keyframe: _Keyframe | None = None
        self._shift: Floats = np.zeros(2)  # of the previous sample from the keyframe

    def estimate_motion(self, image: Image.Image, time: float) -> Motion:
        """Return the motion of an RGB frame. ``time`` must increase between calls."""
        scale = min(1, _THUMBNAIL_SIDE / max(image.size))
        width, height = (max(1, round(side * scale)) for side in image.size)
        thumbnail = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3)
        thumbnail = thumbnail.filter(ImageFilter.GaussianBlur(_BLUR_RADIUS))
        keyframe, motion = self._keyframe, Motion(image.size, np.zeros(4), None)
        if keyframe and keyframe.size == image.size:
            shifts = np.zeros(2), _estimate_shift(keyframe.thumbnail, thumbnail)
            masks = [_compute_change_mask(keyframe.thumbnail, thumbnail, shift) for shift in shifts]
            best = int(np.argmin(list(map(np.count_nonzero, masks))))
            distance = abs(_compute_histogram(keyframe.thumbnail) - _compute_histogram(thumbnail))
            if (
                masks[best].mean() < _MIN_CUT_FRACTION
                or distance.sum() / 2 < _MIN_CUT_HISTOGRAM_DISTANCE
            ):
                shift = (shifts[best] - self._shift) * image.size / thumbnail.size
                motion = Motion(image.size, np.tile(shift, 2), masks[best])
                self._shift = shifts[best]
        if not keyframe or motion.is_cut or time - keyframe.time > _KEYFRAME_INTERVAL - 0.05:
            self._keyframe, self._shift = _Keyframe(time, image.size, thumbnail), np.zeros(2)
        return motion


def _estimate_shift(before: Image.Image, after: Image.Image) -> Floats:
    """Return the translation (x, y) of the content, by phase correlation."""
    window = np.outer(np.hanning(after.height), np.hanning(after.width))
    planes = np.array([before.convert("L"), after.convert("L")], np.float64)
    spectra = np.fft.rfft2((planes - planes.mean(axis=(1, 2), keepdims=True)) * window)
    product = spectra[1] * spectra[0].conj()
    # Partial whitening widens the peak, so that a parabola locates it between pixels.
    correlation = np.fft.irfft2(product / (abs(product) ** 0.5 + 1e-9), window.shape)
    row, column = np.unravel_index(correlation.argmax(), window.shape)
    shift = []
    for values, index in (correlation[row], column), (correlation[:, column], row):
        left, peak, right = values.take([index - 1, index, index + 1], mode="wrap")
        position = index + (right - left) / (2 * (2 * peak - left - right) + 1e-9)
        shift.append(position - len(values) * (index > len(values) / 2))
    return np.array(shift)


def _compute_change_mask(before: Image.Image, after: Image.Image, shift: Floats) -> Mask:
    """Return the pixels that differ after ``shift``. A large new border counts as changed."""
    x, y = shift.tolist()
    aligned = before.convert("RGBA").transform(
        before.size, Image.Transform.AFFINE, (1, 0, -x, 0, 1, -y), Image.Resampling.BILINEAR
    )
    pixels = np.asarray(aligned, np.int16)
    is_changed = abs(pixels[..., :3] - np.asarray(after)).max(axis=2) >= _MIN_PIXEL_CHANGE
    is_new = pixels[..., 3] < 255
    return np.where(is_new, is_new.mean() > 0.15, is_changed)


def _compute_histogram(image: Image.Image) -> Floats:
    """Return the fraction of the pixels in each of 64 RGB bins."""
    bins = (np.asarray(image) // 64 @ [16, 4, 1]).ravel()
    return np.bincount(bins, minlength=64) / len(bins)
