"""The standalone page and the notebook view."""

from playwright.sync_api import expect

from relscene import read_graphs
from relscene.viewer import as_html, view

from .actions import click_button, get_triplets


def test_standalone_page(page, image, fake_models, rider_graph, markup_name, tmp_path):
    paths = [tmp_path / "a.jpg", tmp_path / "<img src=x onerror=window.injected=1>.jpg"]
    for path in paths:
        path.write_bytes(image)
    html_path = tmp_path / "page.html"
    graphs = [rider_graph.keep_objects([2, 0, 1]), fake_models.markup.graph]
    html_path.write_text(as_html(zip(paths, graphs, strict=True)), "utf-8")
    page.goto(html_path.as_uri())
    page.locator(".node", has_text="horse").hover()
    expect(page.locator(".box-label.highlighted")).to_have_text(["horse.1", "person.1"])
    assert page.locator(".frame img").evaluate("image => image.naturalWidth") == 400
    page.get_by_label("Threshold").fill("0.5")
    expect(page.locator(".box:visible")).to_have_count(2)
    click_button(page, "Next photo")
    expect(get_triplets(page)).to_have_text([f"{markup_name}.1 {markup_name} horse.1"])
    with page.expect_download() as download:
        click_button(page, "Download")
    first, second = read_graphs(download.value.path())
    assert first == rider_graph.keep_objects([0, 1]).replace(image="a.jpg")
    assert (second.image, second.predicates) == (paths[1].name, (markup_name,))


def test_notebook_views_are_isolated(page, image, fake_models, rider_graph, markup_name):
    page.set_content(
        view(image, rider_graph)._repr_html_() + fake_models.markup.graph._repr_html_()
    )
    first, second = (page.locator("iframe").nth(index).content_frame for index in (0, 1))
    expect(get_triplets(second).first).to_contain_text(markup_name)
    get_triplets(first).last.hover()
    expect(first.locator(".box-label.highlighted")).to_have_text(["person.1", "hat.1"])
    expect(second.locator(".highlighted")).to_have_count(0)
