"""Opening an image, highlighting, filters and downloads."""

from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from unittest.mock import Mock

from playwright.sync_api import expect

from relscene import read_graphs
from relscene.server import security

from .actions import (
    click_button,
    convert_to_screen,
    get_triplets,
    upload_image,
)


def drop_image(page, image, name):
    script = """([bytes, name]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }"""
    page.evaluate(script, [list(image), name])


def test_upload_highlight_threshold_compare_download_and_refer(page, start_server, image):
    page.goto(start_server())
    upload_image(page, b"plain text", "notes.jpg")
    expect(page.get_by_role("alert")).to_contain_text("notes.jpg: damaged")
    drop_image(page, image, "rider.jpg")
    expect(get_triplets(page)).to_have_text(["person.1 riding horse.1", "person.1 wearing hat.1"])
    expect(page.locator(".attributes")).to_have_text("brown, tall")

    page.mouse.move(*convert_to_screen(page, 200, 35))
    expect(page.locator(".node.highlighted")).to_have_text(["person.1", "hat.1"])
    expect(page.locator(".relations button.highlighted")).to_contain_text("wearing")
    page.locator(".edge text", has_text="riding").hover()
    expect(page.locator(".box-label.highlighted")).to_have_text(["horse.1", "person.1"])

    page.get_by_label("Threshold").fill("0.5")
    expect(page.locator(".edge")).to_have_count(1)
    page.get_by_label("Threshold").fill("0.2")
    expect(get_triplets(page)).to_have_count(2)

    page.select_option("#model", "staged")
    page.get_by_label("Compare rough and refined").check()
    expect(page.locator(".unique .triplet")).to_have_text(
        ["person.1 on horse.1", "person.1 riding horse.1"]
    )
    downloads = []
    page.on("download", lambda download: downloads.append(download))
    page.click("summary")
    with page.expect_download(lambda _: len(downloads) == 2):
        click_button(page, "Graph file .jsonl")
    graphs = {each.suggested_filename: next(read_graphs(each.path())) for each in downloads}
    assert {name: graph.predicates[0] for name, graph in graphs.items()} == {
        "rider.rough.jsonl": "on",
        "rider.refined.jsonl": "ride",
    }

    page.select_option("#model", "refer_only")
    expect(page.locator("#banner")).to_contain_text("makes no graphs")
    page.fill("#refer-query", "person wearing hat")
    page.keyboard.press("Enter")
    expect(page.locator("#banner")).to_contain_text("1 match")
    expect(page.locator(".box-label.highlighted")).to_have_text(["person.1", "hat.1"])


def test_image_stays_on_screen_beside_a_long_list(page, start_server, image, fake_models):
    fake_models.plain.graph = fake_models.plain.graph.keep_relations([0, 1] * 15)
    page.goto(start_server())
    upload_image(page, image)
    page.select_option("#top", "30")
    expect(get_triplets(page)).to_have_count(30)
    expect(get_triplets(page).nth(9)).to_be_in_viewport(ratio=1)
    get_triplets(page).last.hover()
    expect(page.locator(".frame")).to_be_in_viewport(ratio=0.99)


def test_cross_site_page_cannot_run_the_model(
    page, start_server, fake_models, monkeypatch, tmp_path
):
    create_error_response = Mock(wraps=security.create_error_response)
    monkeypatch.setattr(security, "create_error_response", create_error_response)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}")
        site.shutdown()
    script = "url => fetch(url, {method: 'POST', body: 'x', mode: 'no-cors'}).catch(() => null)"
    page.evaluate(script, f"{start_server()}/api/predict")
    assert create_error_response.call_args.args[0] == 403
    assert not fake_models.plain.called.is_set()


def test_api_documentation_loads_offline(page, start_server):
    page.goto(f"{start_server()}/docs")
    expect(page.get_by_text("/api/predict", exact=True)).to_be_visible()
