"""Labeling a directory with the keyboard."""

from playwright.sync_api import expect

from relscene import read_graphs

from .actions import hold_request, wait_until_idle


def test_keyboard_labeling_loses_no_edits(page, start_server, image, markup_name, tmp_path):
    def press_key(key):
        page.keyboard.press(key)
        wait_until_idle(page)

    (image_directory := tmp_path / "images").mkdir()
    names = [f"{index}{markup_name.replace('/', '')}.jpg" for index in range(4)]
    for index, name in enumerate(names):
        (image_directory / name).write_bytes(image + bytes(index))
    # Chromium opens a field's suggestions asynchronously, and they consume PageDown and Escape.
    page.add_init_script("HTMLDataListElement.prototype.replaceChildren = () => {}")
    page.goto(start_server(labeling_directory=image_directory, corrections_directory=tmp_path))
    title, label_input = page.locator(".editor h2").first, page.locator("#labeling-label-1")
    assert title.locator("bdi").text_content() in names
    wait_until_idle(page)

    label_input.fill("")
    press_key("PageDown")  # the form is invalid
    page.keyboard.type("mules")  # contains the keys of Skip and Empty
    page.fill("#labeling-attributes-1", "tall, grey")
    hold_request(page, "**/graph?", lambda: page.keyboard.press("PageDown")).abort()
    expect(page.get_by_role("alert")).to_contain_text("Cannot connect")
    press_key("PageDown")
    expect(title).to_contain_text("no. 2")
    press_key("e")
    label_input.fill("pony")
    press_key("Escape")
    press_key("s")
    press_key("c")
    expect(page.locator("#labeling-banner")).to_contain_text("No photo is left to do")
    expect(page.locator("#labeling-counts")).to_have_text("3 of 4 labelled, 1 skipped")
    press_key("ArrowLeft")
    expect(title).to_contain_text("Skipped")
    expect(label_input).to_have_value("pony")

    edited, empty, confirmed = read_graphs(tmp_path / "graphs.jsonl")
    assert (edited.labels[1], edited.attributes[1]) == ("mules", ("tall", "grey"))
    assert (empty.labels, confirmed.labels) == ((), ("person", "horse", "hat"))
