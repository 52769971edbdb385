"""Editing a graph with the pointer and the keyboard."""

import pytest
from playwright.sync_api import expect

from relscene import read_graphs
from relscene.structures.vocabulary import Vocabulary

from .actions import (
    SAVE,
    click_button,
    convert_to_screen,
    get_button,
    get_center,
    get_triplets,
    open_editor,
    upload_image,
    wait_until_idle,
)


def read_coordinates(page):
    script = "inputs => inputs.map((input) => input.valueAsNumber)"
    return page.locator(".coordinates input").evaluate_all(script)


def drag_pointer(page, start, end):
    page.mouse.move(*convert_to_screen(page, *start))
    page.mouse.down()
    page.mouse.move(*convert_to_screen(page, *end), steps=2)
    page.mouse.up()


def test_edited_graph_is_saved_as_a_valid_data_set(page, start_server, image, tmp_path, cli):
    open_editor(page, start_server(corrections_directory=tmp_path), image)
    page.fill("#label-1", "pony")
    drag_pointer(page, (360, 290), (380, 280))  # a corner handle
    drag_pointer(page, (220, 120), (210, 110))  # the move handle
    drag_pointer(page, (70, 200), (130, 250))  # a new box inside the selected one
    click_button(page, SAVE)
    expect(page.locator("#label-3")).to_be_focused()  # its label is empty
    page.keyboard.type("kite")
    page.fill("#attributes-3", "red, small,")
    page.click("#remove-object-0")
    click_button(page, "Undo")
    page.click("#remove-object-2")
    click_button(page, "Add relation")
    page.select_option("#object-1", "kite.1")
    page.fill("#predicate-1", "holding")

    page.once("dialog", lambda dialog: dialog.dismiss())
    with page.expect_event("dialog"):
        upload_image(page, image, "another.jpg")
    click_button(page, "Done")
    expect(page.locator("#banner")).to_contain_text("not saved")
    click_button(page, SAVE)
    expect(page.locator("#banner")).to_contain_text("holds 1 photo")

    [graph] = read_graphs(tmp_path / "graphs.jsonl")
    assert (graph.labels, graph.predicates) == (("person", "pony", "kite"), ("ride", "hold"))
    assert graph.attributes == ((), ("brown", "tall"), ("red", "small"))
    assert graph.boxes[1:].ravel() == pytest.approx([50, 110, 370, 270, 70, 200, 130, 250], abs=1.5)
    assert cli("check", tmp_path, "--no-analysis").returncode == 0

    page.reload()
    upload_image(page, image)
    expect(get_triplets(page)).to_have_text(["person.1 riding pony.1", "person.1 holding kite.1"])


def test_double_click_and_key_repeat_act_once(page, start_server, image, tmp_path):
    page.goto(start_server(corrections_directory=tmp_path))
    upload_image(page, image)
    click_button(page, "Correct")
    page.mouse.move(*get_center(get_button(page, SAVE)))
    wait_until_idle(page)
    page.mouse.down(click_count=2)  # the second click of a double click on Correct
    page.mouse.up(click_count=2)
    wait_until_idle(page)
    assert not (tmp_path / "graphs.jsonl").exists()

    page.dblclick("#remove-object-0")
    expect(page.locator(".object-row")).to_have_count(2)
    for _ in range(2):
        page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    expect(page.locator(".object-row")).to_have_count(1)
    get_button(page, "Undo").dblclick()
    expect(page.locator(".object-row")).to_have_count(3)


def test_coordinates_spelling_suggestions_and_cancel(page, start_server, image, fake_models):
    names = [f"woman {index}" for index in range(1500)]
    fake_models.plain.vocabulary = Vocabulary([*names, "old man", "mango", "man"], ["ride"])
    open_editor(page, start_server(), image)
    page.click("#label-2")
    for order, box in [
        ((0, 1, 2, 3), [300, 150, 380, 250]),
        ((0, 1, 2, 3), [16, 12, 48, 36]),
        ((3, 2, 1, 0), [2, 1, 10, 8]),
    ]:
        for index in order:
            page.fill(f"#coordinate-{index}", str(box[index]))
        page.keyboard.press("Enter")
        assert read_coordinates(page) == box
    page.click("#coordinate-0")
    page.keyboard.type("7")
    page.keyboard.press("Escape")
    page.keyboard.press("Tab")
    assert read_coordinates(page) == box

    page.fill("#label-2", "man")
    suggestions = page.locator("#label-suggestions option").evaluate_all("o => o.map(x => x.value)")
    assert (suggestions[:4], len(suggestions)) == (["man", "mango", "old man", "woman 0"], 20)
    page.fill("#label-2", "Person")
    page.keyboard.press("Tab")
    assert "Changed “Person” to “person”" in page.text_content(".notice")
    expect(page.locator("#object-1 option:checked")).to_have_text("person.2")

    page.once("dialog", lambda dialog: dialog.dismiss())
    click_button(page, "Cancel")
    expect(page.locator("#label-2")).to_have_value("person")
    page.once("dialog", lambda dialog: dialog.accept())
    click_button(page, "Cancel")
    expect(get_triplets(page).last).to_have_text("person.1 wearing hat.1")


def test_keyboard_only_from_wrong_token_to_save(page, start_server, image, tmp_path):
    def tab_to_element(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab never reaches {selector}")

    page.goto(start_server(corrections_directory=tmp_path, token="t" * 16))
    expect(page.locator("#token")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.locator("#login-message")).to_contain_text("wrong")
    page.keyboard.insert_text("t" * 16)
    page.keyboard.press("Enter")
    wait_until_idle(page)
    with page.expect_file_chooser() as chooser:
        tab_to_element("#choose")
        page.keyboard.press("Enter")
    chooser.value.set_files({"name": "a.jpg", "mimeType": "image/jpeg", "buffer": image})
    expect(get_triplets(page)).to_have_count(2)
    tab_to_element(".relations button")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".box-label.highlighted")).to_have_text(["person.1", "hat.1"])
    page.focus("#correct")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Correct the graph")).to_be_focused()
    tab_to_element("#add-box")
    page.keyboard.type("\ndog\n")
    expect(page.locator(".frame")).to_be_focused()
    for key in ("ArrowRight", "Shift+ArrowDown", "Shift+Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#banner")).to_contain_text("Saved")
    [graph] = read_graphs(tmp_path / "graphs.jsonl")
    assert graph.objects[3][:2] == ("dog", (142, 105, 262, 197))
