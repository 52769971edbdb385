"""Find, the search section and name lists."""

import pytest
from playwright.sync_api import expect

from .actions import PHONE, click_button, get_triplets, hold_request, upload_image


def test_results_never_appear_under_another_model_or_query(page, start_server, image, index_path):
    page.goto(start_server(index_path=index_path))
    upload_image(page, image)
    expect(get_triplets(page)).to_have_count(2)
    route = hold_request(page, "**/api/models/*", lambda: page.select_option("#model", "staged"))
    expect(page.locator(".triplet:visible, .box:visible, .node:visible")).to_have_count(0)
    route.continue_()
    expect(get_triplets(page)).to_have_count(2)
    page.select_option("#model", "corrupt")
    expect(page.get_by_role("alert")).to_contain_text("weights are corrupt")
    expect(page.locator(".triplet, .box")).to_have_count(0)

    page.get_by_role("link", name="Search").click()
    page.fill("#search-query", "person riding horse")
    route = hold_request(page, "**/api/search?*", lambda: page.keyboard.press("Enter"))
    page.fill("#search-query", "dog on sofa")
    route.continue_()
    expect(page.locator("#search-status b")).to_have_text("4 photos for “person riding horse”.")


def test_find_shows_the_report_and_uses_the_name_lists(
    page, start_server, image, fake_models, markup_name
):
    def submit_query(query):
        page.fill("#refer-query", query)
        page.keyboard.press("Enter")

    banner = page.locator("#banner")
    page.goto(start_server())
    upload_image(page, image)
    page.click("#names")
    page.fill("[name=object_names]", "pony, Pony")
    click_button(page, "Apply")
    expect(page.locator("#names-error")).to_contain_text("duplicates name 1")
    page.fill("[name=object_names]", "pony\nnuts, bolts")
    with page.expect_response("**/api/predict?*"):
        click_button(page, "Apply")
    assert fake_models.plain.options.pop("object_names") == ("pony", "nuts, bolts")

    submit_query("two brown ponies riding today")
    expect(banner.locator("dd")).to_have_text(
        ["2 brown pony riding", f"horse, {markup_name}", "“today”"]
    )
    expect(page.locator(".objects .highlighted .attributes")).to_have_text(["brown, riding"] * 2)
    assert fake_models.plain.options["object_names"] == ("pony", "nuts, bolts")
    submit_query("blorp")
    expect(banner).to_contain_text("Cannot judge “blorp”")

    page.select_option("#model", "staged")  # a closed vocabulary
    submit_query("dog")
    expect(banner).to_contain_text("Not there")
    assert fake_models.staged.options["object_names"] == ("pony", "nuts, bolts")


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_search_markup_and_long_names_on_a_phone(
    page, start_server, index_path, image, markup_name, tmp_path
):
    def get_page_width():
        return page.evaluate("document.documentElement.scrollWidth")

    url = start_server(index_path=index_path, corrections_directory=tmp_path / "corrected")
    page.goto(f"{url}/#search")
    page.fill("#search-query", "person riding horse")
    page.keyboard.press("Enter")
    expect(page.locator(".hit").first.locator(".box-label")).to_have_text(["horse", "person"])
    expect(page.locator(".hit:disabled")).to_have_count(2)
    assert get_page_width() == 360
    page.evaluate("scrollTo(0, 200)")
    page.locator(".hit").first.tap()
    expect(page.locator("#banner")).to_contain_text("matches the search “person riding horse”")
    expect(page.locator(".scene .box-label.highlighted")).to_have_text(["horse.1", "person.1"])
    expect(page.locator(".relations .highlighted")).to_contain_text("riding")
    assert page.evaluate("scrollY") == 0
    click_button(page, "Show the whole graph")
    expect(get_triplets(page)).to_have_count(2)

    page.select_option("#model", "markup")
    upload_image(page, image, file_name := "<img src=x onerror=window.injected=1>.jpg")
    expect(page.locator("#file-name")).to_have_text(file_name)
    expect(get_triplets(page).first).to_have_text(f"{markup_name}.1 {markup_name} horse.1")
    expect(page.locator(".attributes")).to_have_text(markup_name)
    get_triplets(page).last.tap()
    expect(page.locator(".box-label.highlighted")).to_have_text([f"{markup_name}.1", "hat.1"])
    assert get_page_width() == 360
    click_button(page, "Correct")
    expect(page.locator("#label-0")).to_have_value(markup_name)
    assert get_page_width() == 360

    for selector in ("#label-2", "#predicate-1"):
        page.fill(selector, "wide-brimmed straw hat")
        assert page.locator(selector).evaluate("input => input.scrollWidth <= input.clientWidth")
