"""User actions and locators that the browser tests share. Images are 400 x 300."""

PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True}
SAVE = "Save as training data"


def upload_image(page, image, name="rider.jpg"):
    page.set_input_files("#file", {"name": name, "mimeType": "image/jpeg", "buffer": image})


def wait_until_idle(page):
    page.wait_for_selector("body[aria-busy=false]")


def open_editor(page, url, image):
    page.goto(url)
    upload_image(page, image)
    click_button(page, "Correct")
    wait_until_idle(page)


def get_triplets(container):
    return container.locator(".triplet:visible")


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def click_button(page, name):
    get_button(page, name).click()


def get_center(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def convert_to_screen(page, x, y):
    frame = page.locator(".frame").bounding_box()
    return frame["x"] + x * frame["width"] / 400, frame["y"] + y * frame["height"] / 300


def hold_request(page, pattern, trigger):
    """Call ``trigger``, and return the intercepted route of the request that it causes."""
    routes = []
    # The route stays registered: removing it can strand a request that is in flight.
    page.route(pattern, lambda route: route.fallback() if routes else routes.append(route))
    with page.expect_request(pattern):
        trigger()
    while not routes:
        page.wait_for_timeout(10)
    return routes[0]
