"""The viewer in headless Chromium. Pointer positions come from the drawn pixels, not from the viewer's geometry."""

import base64
import io
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.target_site.review.client import Client
from tests.target_site.review.conftest import HOSTILE_NAME, LABEL_VALUE, RASTER_SHAPE, SCANS

READER = "<b>Reader 1</b>"
MIN_MARKER_BRIGHTNESS = 200


@pytest.fixture(scope="module")
def browser():
    if not (executable_path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path, args=["--disable-background-networking"])
        yield browser
        browser.close()


class Tab:
    """A page that records its console errors, its alerts, and its requests to anywhere but its server."""

    def __init__(self, browser):
        self.page = browser.new_page(viewport={"width": 1200, "height": 520})
        self.errors = []
        self.page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("dialog", lambda dialog: (self.errors.append(dialog.type), dialog.accept()))
        self.page.on(
            "request", lambda request: request.url.startswith(self.url_prefixes) or self.errors.append(request.url)
        )

    def open_viewer(self, server, name=None):
        self.url_prefixes = (server.url, "data:")
        self.page.goto(server.url + (f"#{Client(server.url).list_cases()[name]['id']}" if name else ""))
        self.page.fill("#reader-name", READER)
        self.page.keyboard.press("Enter")
        self.wait_until_idle()

    def wait_until_idle(self):
        self.page.wait_for_function(
            """() => !document.querySelector("#accept").disabled && !document.querySelector("[aria-busy=true]")
                && document.querySelector("#save-state").textContent !== "Saving…" """
        )

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.wait_until_idle()

    def select_case(self, name):
        self.page.locator("#cases .name").get_by_text(name, exact=True).click()
        expect(self.page.locator("#case-name")).to_have_text(name)
        self.wait_until_idle()

    def list_visible_cases(self):
        return self.page.locator("#cases li:visible .name").all_text_contents()

    def read_pixels(self, plane_index=0):
        uri = self.page.locator("canvas").nth(plane_index).evaluate("canvas => canvas.toDataURL()")
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).convert("RGB"))

    def locate_marker(self, plane_index=0):
        """Return the page coordinates of the center of the nearly white pixels, or None."""
        rows, columns = np.nonzero((self.read_pixels(plane_index) > MIN_MARKER_BRIGHTNESS).all(axis=2))
        box = self.page.locator("canvas").nth(plane_index).bounding_box()
        return (box["x"] + columns.mean() + 0.5, box["y"] + rows.mean() + 0.5) if len(rows) else None

    def find_marker(self):
        """Set a window in which only the marker is white, and step through the first plane's slices to it."""
        self.page.fill("#window-width", "100")
        self.page.fill("#window-level", "1500")
        self.press_keys("Enter")
        self.page.locator(".viewport").first.hover()
        self.press_keys("PageUp")
        for _ in range(5):
            if position := self.locate_marker():
                return position
            self.press_keys("ArrowDown")
        raise AssertionError("no slice shows the marker")

    def paint_voxel(self, position, key="b"):
        self.page.fill("#brush-size", "1")
        self.press_keys("Enter", key)
        self.page.mouse.click(*position)
        self.wait_until_idle()


@pytest.fixture
def open_tab(browser):
    tabs = []
    yield lambda: tabs.append(Tab(browser)) or tabs[-1]
    for tab in tabs:
        tab.page.close()
    assert [error for tab in tabs for error in tab.errors] == []


def test_edit_undo_accept_and_restart_store_exactly_the_edited_voxels(open_tab, results):
    tab = open_tab()
    page = tab.page
    with results.start_server() as server:
        tab.open_viewer(server, "oblique")
        assert page.text_content(".caption").partition(" · ")[0].endswith("/5, oblique")
        for name in ("oblique", "flipped"):
            tab.select_case(name)
            x, y = tab.find_marker()
            box = page.locator("canvas").first.bounding_box()
            assert (x < box["x"] + box["width"] / 2, y < box["y"] + box["height"] / 2) == (True, True)
            plane_index = 0
            if name == "flipped":  # Edit in the sagittal plane, zoomed in and panned.
                tab.press_keys("v")
                page.mouse.click(x, y)
                tab.press_keys("+", "g")
                page.mouse.down()
                page.mouse.move(x + 20, y + 30)
                page.mouse.up()
                tab.wait_until_idle()
                np.testing.assert_allclose(tab.locate_marker(), (x + 20, y + 30), atol=1.5)
                plane_index = 2
            x, y = tab.locate_marker(plane_index)
            tab.paint_voxel((x, y))
            expected_changes = {SCANS[name][2]: LABEL_VALUE}
            assert results.list_changed_voxels(name) == expected_changes

            page.fill("#brush-size", "12")
            tab.press_keys("Enter")
            page.mouse.down()
            page.mouse.move(x + 90, y + 60, steps=2)
            page.mouse.up()
            tab.wait_until_idle()
            assert len(results.list_changed_voxels(name)) > 3
            tab.press_keys("Control+z")
            assert results.list_changed_voxels(name) == expected_changes
        assert page.text_content("#save-state") == "Saved"
        tab.press_keys("Control+z", "Control+Shift+z", "a")
        expect(page.locator("#case-name")).not_to_have_text("flipped")
        tab.wait_until_idle()
        next_name = page.text_content("#case-name")
        tab.press_keys("a")
        expect(page.locator("#cases [data-status=accepted]")).to_have_count(2)
        tab.wait_until_idle()
        statuses = {"oblique": "edited", "flipped": "accepted", next_name: "accepted"}
        page.goto("about:blank")

    with results.start_server() as server:
        tab.open_viewer(server, "flipped")
        assert page.text_content("#case-status").startswith(f"Accepted with corrections by {READER}")
        assert page.locator("#cases [data-status=accepted]").count() == 2
        voxel_count = np.count_nonzero(results.read_prediction("flipped")) + 1
        assert float(page.text_content("#structures td.number")) == pytest.approx(voxel_count * 0.0144, abs=0.05)
    for name, status in statuses.items():
        assert (results.list_revisions(name)[-1].status, results.list_revisions(name)[-1].reader) == (status, READER)
    for name in ("oblique", "flipped"):
        assert results.list_changed_voxels(name) == {SCANS[name][2]: LABEL_VALUE}


def test_conflicting_or_failed_save_is_shown_and_loses_no_edit(open_tab, results):
    first, second = open_tab(), open_tab()
    with results.start_server() as server:
        first.open_viewer(server, "oblique")
        second.open_viewer(server, "oblique")
        position = first.find_marker()
        first.paint_voxel(position)
        first_changes = results.list_changed_voxels("oblique")
        second.paint_voxel(position)
        assert f"not saved. {READER} has changed this case" in second.page.text_content("#alert")
        second.press_keys("a", "n", "p")
        assert second.page.text_content("#case-name") == "oblique"
        assert [revision.status for revision in results.list_revisions("oblique")] == ["edited"]
        second.page.click("[data-action=merge]")
        expect(second.page.locator("#save-state")).to_have_text("Saved")
        changes = results.list_changed_voxels("oblique")
        assert (len(changes), changes.items() > first_changes.items()) == (2, True)

        first.press_keys("a")
        first.page.click("[data-action=discard]")
        expect(first.page.locator("#alert")).to_be_hidden()
        first.wait_until_idle()
        assert results.list_revisions("oblique")[-1].status == "edited"
        for tab in (first, second):
            assert "409" in tab.errors.pop()

        first.find_marker()
        first.page.context.set_offline(True)
        first.paint_voxel(position, "e")
        assert "does not reply" in first.page.text_content("#alert")
        assert "DISCONNECTED" in first.errors.pop()
        first.page.context.set_offline(False)
        first.page.click("[data-action=retry]")
        expect(first.page.locator("#save-state")).to_have_text("Saved")
        assert results.list_changed_voxels("oblique").keys() == changes.keys() - first_changes.keys()


def test_controls_back_printing_failed_scans_mixed_models_and_2d_images(open_tab, results):
    for name in (*SCANS, "raster"):
        results.update_quality(name, reasons=["left_atrium is unstable"] if name == "oblique" else [])
    tab = open_tab()
    page = tab.page
    with results.start_server() as server:
        tab.open_viewer(server, HOSTILE_NAME)
        assert page.text_content("#case-name") == HOSTILE_NAME
        assert page.locator("img, b").count() == 0
        expect(page.locator("#problems")).to_contain_text("damaged")
        assert (page.locator("#cases").get_by_text("model 3").count(), len(tab.list_visible_cases())) == (3, 4)

        # The volumes follow the contours and are labeled, and a decision needs the current contours on screen.
        tab.select_case("flipped")
        adapted_pixels = tab.read_pixels()
        page.click("[data-layer=baseline]")
        expect(page.locator("#layer-title")).to_have_text("Before adaptation (model 1)")
        tab.wait_until_idle()
        volume_ml = np.count_nonzero(results.read_prediction("flipped", "unadapted")) * 0.0144
        assert float(page.text_content("#structures td.number")) == pytest.approx(volume_ml, abs=0.05)
        assert (tab.read_pixels() != adapted_pixels).any()
        tab.press_keys("a")
        assert not results.list_revisions("flipped")
        np.testing.assert_array_equal(tab.read_pixels(), adapted_pixels)
        tab.press_keys("u")
        expect(page.locator("#uncertainty-legend")).to_be_visible()
        tab.wait_until_idle()
        assert (tab.read_pixels()[..., 0] > adapted_pixels[..., 0]).any()
        tab.press_keys("u")

        # After a click on a control, the arrow keys change the slice and not that control.
        page.locator(".viewport").first.hover()
        tab.press_keys("PageUp")
        for slice_number, selector in enumerate(("[data-layer=baseline]", "#window-width", "#search"), start=2):
            page.click(selector)
            tab.press_keys("ArrowDown")
            assert page.text_content(".caption").startswith(f"Axial {slice_number}/5")
        assert page.text_content("#layer-title").startswith("Before adaptation")
        page.fill("#search", "Left Atrium")
        assert tab.list_visible_cases() == ["oblique"]
        page.fill("#search", "")

        tab.select_case("raster")
        assert (page.locator(".plane").count(), page.text_content("#size-heading")) == (1, "Pixels")
        assert page.is_disabled("[data-layer=baseline]")
        page.fill("#window-width", "100")
        page.fill("#window-level", "1500")
        tab.press_keys("Enter")
        tab.paint_voxel(tab.locate_marker())
        mask = results.corrections.load_mask(results.list_revisions("raster")[-1])
        ((column, row),) = np.argwhere(mask[..., 0] != np.asarray(Image.open(results.root / "out/raster.png")).T)
        assert (mask.shape, 2200 <= column < 2210, 10 <= row < 20) == ((*RASTER_SHAPE, 1), True, True)
        tab.press_keys("r")
        expect(page.locator("#case-name")).not_to_have_text("raster")
        page.go_back()
        expect(page.locator("#case-status")).to_contain_text("Rejected")
        page.go_back()
        expect(page.locator("#case-name")).to_have_text("flipped")

        # After Back from another page, the controls describe what is shown.
        tab.wait_until_idle()
        tab.press_keys("c")
        page.select_option("#filter", "rejected")
        assert tab.list_visible_cases() == ["raster"]
        page.goto("about:blank")
        page.go_back()
        tab.wait_until_idle()
        assert (page.input_value("#filter"), len(tab.list_visible_cases())) == ("all", 4)
        assert page.text_content("[data-layer][aria-pressed=true]") == "Current"
        np.testing.assert_array_equal(tab.read_pixels(), adapted_pixels)

        for width in (1000, 600, 360):
            page.set_viewport_size({"width": width, "height": 400})
            page.locator("nav footer").scroll_into_view_if_needed()
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            if width < 760:
                expect(page.locator("#case-name")).to_be_in_viewport()
        page.set_viewport_size({"width": 1000, "height": 200})
        assert page.eval_on_selector("#list-scroller", "list => list.scrollHeight > list.clientHeight")
        page.emulate_media(media="print")
        assert not page.eval_on_selector("#list-scroller", "list => list.scrollHeight > list.clientHeight")
        assert (page.is_visible("#toolbar"), page.locator("canvas:visible").count()) == (False, 3)


def test_touching_structures_are_outlined_in_their_legend_colors(open_tab, target, ct_data, tmp_path):
    target.predict(min(ct_data.glob("imagesTr/*")), tmp_path / "out")
    tab = open_tab()
    with target.review(tmp_path / "out") as server:
        client = Client(server.url)
        (name,) = client.list_cases()
        case = client.open_case(name)
        slice_count, row_count, column_count = case["shape"]
        half_size = row_count // 2 * column_count
        runs = [[index * half_size, half_size, 1 + index % 2] for index in range(2 * slice_count)]
        client.save_case(case, "edited", runs=np.ravel(runs).tolist())
        tab.open_viewer(server)
        pixels = tab.read_pixels()
        swatches = tab.page.eval_on_selector_all(".swatch", "items => items.map(item => item.style.background)")
    colored_rows = [row for row, pixel in enumerate(pixels[:, pixels.shape[1] // 2]) if np.ptp(pixel)]
    colors = [f"rgb{tuple(pixels[row, pixels.shape[1] // 2].tolist())}" for row in colored_rows]
    assert colors == 4 * swatches[:1] + 4 * swatches[1:2]
    assert colored_rows[5] - colored_rows[2] == 3
