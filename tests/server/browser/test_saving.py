"""Saving corrections: conflicts, history and failed requests."""

from base64 import b64encode

from playwright.sync_api import expect

from relscene import read_graphs
from relscene.formats.graph_file import to_record

from .actions import (
    SAVE,
    click_button,
    get_center,
    get_triplets,
    hold_request,
    open_editor,
    upload_image,
    wait_until_idle,
)


def save_label(page, label):
    page.fill("#label-1", label)
    click_button(page, SAVE)


def read_labels(directory):
    return [graph.labels[1] for graph in read_graphs(directory / "graphs.jsonl")]


def test_editing_another_view_asks_before_replacing(page, start_server, image, tmp_path):
    def find_matches():
        page.fill("#refer-query", "person wearing hat")
        page.keyboard.press("Enter")

    open_editor(page, start_server(corrections_directory=tmp_path), image)
    save_label(page, "pony")
    dialog = page.locator("#history-dialog")
    page.on("dialog", lambda confirmation: confirmation.accept())
    for change_view in (
        lambda: click_button(page, "Show the model’s graph"),
        lambda: page.select_option("#model", "staged"),
        find_matches,
    ):
        change_view()
        click_button(page, "Correct")
        click_button(page, SAVE)
        expect(get_triplets(dialog).first).to_have_text("person.1 riding pony.1")
        click_button(page, "Keep them")
        click_button(page, "Cancel")
    click_button(page, "Correct")
    page.fill("#label-1", "mule")
    click_button(page, "Done")
    click_button(page, SAVE)
    expect(dialog).to_be_visible()
    page.keyboard.press("Escape")
    wait_until_idle(page)
    assert read_labels(tmp_path) == ["pony"]


def test_two_servers_conflict_restore_and_remove(
    page, start_server, create_client, rider_graph, image, tmp_path
):
    dialog, banner = page.locator("#history-dialog"), page.locator("#banner")

    def save_on_other_server(label):
        graph = to_record(rider_graph.replace(labels=["person", label, "hat"]))
        body = {"photo": b64encode(image).decode(), "graph": graph}
        other_client.post("/api/corrections", json=body).raise_for_status()

    open_editor(page, start_server(corrections_directory=tmp_path), image)
    other_client = create_client(corrections_directory=tmp_path)
    save_on_other_server("pony")
    save_label(page, "mule")
    expect(get_triplets(dialog).first).to_contain_text("pony")
    save_on_other_server("zebra")  # while the dialog still displays the pony
    click_button(page, "Replace them")
    expect(get_triplets(dialog).first).to_contain_text("zebra")
    assert read_labels(tmp_path) == ["zebra"]
    click_button(page, "Replace them")
    expect(banner).to_contain_text("Saved")
    assert read_labels(tmp_path) == ["mule"]

    click_button(page, "History")
    expect(get_triplets(dialog).first).to_contain_text("mule")
    save_on_other_server("yak")
    click_button(page, "Remove from training data")
    expect(dialog).to_contain_text("Nothing was removed")
    expect(get_triplets(dialog).first).to_contain_text("yak")
    click_button(page, "Remove from training data")
    expect(banner).to_contain_text("Removed")
    assert read_labels(tmp_path) == []

    page.reload()
    upload_image(page, image)
    click_button(page, "History")
    expect(page.locator("#version option")).to_have_count(4)
    page.select_option("#version", index=3)
    expect(get_triplets(dialog).first).to_contain_text("pony")
    click_button(page, "Restore this version")
    expect(banner).to_contain_text("Restored")
    [graph] = read_graphs(tmp_path / "graphs.jsonl")
    assert (graph.labels[1], graph.attributes[1]) == ("pony", ("brown", "tall"))


def test_slow_and_failed_requests_lose_no_edits(page, start_server, image, tmp_path):
    open_editor(page, start_server(corrections_directory=tmp_path), image)
    route = hold_request(page, "**/api/corrections?", lambda: save_label(page, "mule"))
    page.mouse.click(*get_center(page.locator("#label-0")))
    page.keyboard.type("lost")
    route.abort()
    expect(page.get_by_role("alert")).to_contain_text("Cannot connect")
    expect(page.locator("#label-0")).to_have_value("person")  # read-only while saving
    expect(page.locator("#label-1")).to_have_value("mule")
    click_button(page, "Undo")
    click_button(page, "Done")
    expect(get_triplets(page).first).to_have_text("person.1 riding horse.1")
    expect(page.locator("#banner")).to_be_hidden()

    click_button(page, "Correct")
    save_label(page, "pony")
    expect(page.locator("#banner")).to_contain_text("Saved")
    upload_image(page, image + b"\0", "other.jpg")
    expect(get_triplets(page).first).to_contain_text("horse")
    route = hold_request(page, "**/page/preview?", lambda: upload_image(page, image))
    click_button(page, "Correct")
    route.continue_()
    expect(page.locator("#label-1")).to_have_value("pony")
