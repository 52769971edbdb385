"""Image previews that every browser can display: upright, downscaled and without EXIF data."""

import base64
import io

from relscene.formats.image import ImageSource, load_image

PAGE_PREVIEW_SIZE = 1600  # of the image that the server's page displays and edits


def encode_preview(source: ImageSource, max_size: int = 1280) -> dict[str, str | int]:
    """Return a JPEG data URL of at most ``max_size`` pixels, and the upright original's size."""
    image, buffer = load_image(source, detail=max_size), io.BytesIO()
    image.pixels.thumbnail((max_size, max_size))
    image.pixels.save(buffer, "JPEG", quality=82)
    url = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return {"url": url, "width": image.width, "height": image.height}
