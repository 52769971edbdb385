import base64
import html
import io
import json
import re
from itertools import repeat

import pytest
from PIL import Image

from relscene import SceneGraph, view
from relscene.errors import ImageError, UsageError
from relscene.viewer import MAX_IMAGES, as_html

GRAPH = SceneGraph(["person", "horse"], [[0, 0, 20, 30], [10, 10, 40, 50]], [[0, 1]], ["ride"])


def parse_entries(page):
    return json.loads(re.search(r'id="entries">(.*?)</script>', page)[1])


def test_page_embeds_an_upright_preview_without_exif_or_paths(tmp_path):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "Camera maker"
    Image.new("RGB", (2560, 640)).save(path := tmp_path / "a.jpg", exif=exif)
    page = as_html([(path, GRAPH.replace(image=str(path)))])
    [entry] = parse_entries(page)
    preview = Image.open(io.BytesIO(base64.b64decode(entry["image"].pop("url").partition(",")[2])))
    assert (preview.size, dict(preview.getexif())) == ((320, 1280), {})
    assert entry["image"] == {"width": 640, "height": 2560}
    assert tmp_path.name not in page


def test_equal_file_names_keep_the_directories_that_distinguish_them(tmp_path):
    names = ["2026/cam1/0001.jpg", "2026/cam2/0001.jpg", "2026/cam2/0002.jpg"]
    entries = parse_entries(as_html((tmp_path / name, GRAPH) for name in names))
    images = [entry["scene"]["graph"]["image"] for entry in entries]
    assert images == ["cam1/0001.jpg", "cam2/0001.jpg", "0002.jpg"]


def test_too_many_images_are_rejected_before_any_is_read(tmp_path, caplog):
    with pytest.raises(UsageError, match=f"at most {MAX_IMAGES}"):
        as_html(repeat((tmp_path / "a.jpg", GRAPH)))
    assert not caplog.text


def test_missing_image_is_logged_and_its_graph_is_kept(tmp_path, caplog):
    [entry] = parse_entries(as_html([(tmp_path / "missing.jpg", GRAPH)]))
    assert (entry["image"], "missing.jpg" in caplog.text) == ({"width": 40, "height": 50}, True)
    with pytest.raises(ImageError, match=r"missing\.jpg"):
        view(tmp_path / "missing.jpg", GRAPH)


def test_names_may_contain_script_tags_and_surrogates():
    name = "</script><!--<script>\udcff\u2028"
    page = view(None, GRAPH.replace(labels=[name, "horse"], image="<b>\udcff.jpg")).html
    assert (page.encode().count(b"<script"), "<b>" in page) == (2, False)
    assert parse_entries(page)[0]["scene"]["graph"]["objects"][0]["label"] == name


def test_unicode_spaces_and_joiners_are_displayed_verbatim():
    name = "a\u202fb\u00a0c\u3000d\u200ce\u200df"
    graph = GRAPH.replace(labels=[name, "horse"], attributes=[[name], []], image=f"{name}.png")
    page = view(None, graph).html
    [entry] = parse_entries(page)
    assert f"<title>{name}.png</title>" in page
    assert (entry["scene"]["names"][0], entry["scene"]["attributes"][0]) == (f"{name}.1", name)


def test_graph_repr_embeds_the_image_only_for_an_absolute_path(samples):
    def get_image_entry(graph):
        return parse_entries(html.unescape(graph._repr_html_()))[0]["image"]

    assert "url" in get_image_entry(GRAPH.replace(image=str(samples / "coffee.png")))
    assert "url" not in get_image_entry(GRAPH.replace(image="coffee.png"))
    assert get_image_entry(SceneGraph()) == {"width": 1, "height": 1}
