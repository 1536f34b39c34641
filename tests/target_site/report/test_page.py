"""report.html and run.html in headless Chromium."""

import io
import re
import shutil

import nibabel
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import segbridge
from shared.datasets.scan_identity import ScanIdentity
from shared.io.scan import Geometry
from target_site.prediction import report_builder
from target_site.quality.schema import DiceEstimate
from target_site.report.views import render_views
from target_site.report.writer import read_report, write_report
from tests.target_site.report.helpers import INJECTION_NAME, find_case, read_csv_rows

ESTIMATE = DiceEstimate(value=84.2, lower=75.6, upper=90.1)
LIST_CLIPPED_ELEMENTS = """[...document.body.querySelectorAll(':not(.window)')]
    .filter(element => getComputedStyle(element).overflowY != 'visible' && element.scrollHeight > element.clientHeight)
    .map(element => element.tagName)"""
LIST_OVERFLOWING_ELEMENTS = """[...document.querySelectorAll('html, section, .scroll, td')]
    .filter(element => element.scrollWidth > element.clientWidth).map(element => element.tagName + element.id)"""


@pytest.fixture(scope="module")
def shared_page():
    """One browser tab for all tests, since each new one starts a renderer process."""
    if not (executable_path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path, args=["--disable-background-networking"])
        yield browser.new_page()


@pytest.fixture
def open_page(shared_page):
    """A function that opens a file. On teardown, the page must have logged nothing and requested no other URL."""
    page = shared_page
    page.set_viewport_size({"width": 1280, "height": 720})
    page.emulate_media(media="null")
    messages = []
    listeners = {
        "console": lambda message: messages.append(message.text),
        "pageerror": lambda error: messages.append(str(error)),
        "request": lambda request: request.is_navigation_request() or messages.append(request.url[:80]),
    }
    for event_name, listener in listeners.items():
        page.on(event_name, listener)

    def navigate(path):
        page.goto(path.as_uri())
        return page

    yield navigate
    for event_name, listener in listeners.items():
        page.remove_listener(event_name, listener)
    assert [message for message in messages if not message.startswith("data:")] == []


def list_visible_cases(page):
    return page.locator("#cases tbody tr:visible .case").all_text_contents()


def test_controls_work_offline_and_names_are_escaped(open_page, output_directory):
    page = open_page(output_directory / "report.html")
    assert list_visible_cases(page)[0] == page.text_content("#case-name") == "noise"
    assert "signed by north" in page.inner_text("header")
    assert "</script><i>" in page.text_content(".model-card")
    page.click("[data-key=name]")
    assert list_visible_cases(page) == [INJECTION_NAME, "b9", "b10", "noise"]
    page.click("[data-key=name]")
    assert list_visible_cases(page)[0] == "noise"
    page.fill("#search", "<B>")
    assert list_visible_cases(page) == [page.text_content("#case-name")] == [INJECTION_NAME]
    assert page.locator("#cases b, #case-name b, i").count() == 0
    page.fill("#search", "")
    page.check("#only-flagged")
    assert set(list_visible_cases(page)) == {
        case.name for case in read_report(output_directory).cases if case.quality.reasons
    }
    page.uncheck("#only-flagged")
    page.click("#cases >> text=b10")
    page.keyboard.press("n")
    assert page.text_content("#case-name") == "b9"

    assert page.locator("#planes .title").all_text_contents() == ["Axial", "Coronal", "Sagittal"]
    axial = page.locator("#planes figure").first
    screenshots = [axial.locator(".frame").screenshot()]
    for perform_action in (
        lambda: page.keyboard.press("ArrowRight"),
        lambda: page.keyboard.press("b"),
        lambda: page.check("[value=off]"),
    ):
        perform_action()
        screenshots.append(axial.locator(".frame").screenshot())
    assert len(set(screenshots)) == 4
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_true_dice_is_added_for_cases_with_labels(open_page, results, output_directory):
    scores = segbridge.evaluate(output_directory, results.root / "labels", report=True)
    assert f"{scores.mean.dice:.1f} (95% interval" in open_page(output_directory / "report.html").inner_text(
        "#true-dice"
    )
    dice = {row["case"]: row["dice"] for row in read_csv_rows(output_directory)}
    assert dice["noise"] == ""
    assert float(dice["b9"]) == pytest.approx(np.mean([score.dice for score in scores.cases["b9"].values()]), abs=1e-3)
    assert not (output_directory / "earlier").exists()


def test_model_pages_show_loss_curves_and_candidates(open_page, sites, target, ct_data):
    points = open_page(sites.source.models()[0].folder / "run.html").get_attribute("polyline", "points").split()
    assert float(points[0].split(",")[1]) < 20 < 70 < float(points[-1].split(",")[1])  # In SVG, y grows downward.
    model = target.adapt(next((ct_data / "imagesTr").iterdir()), steps=3)
    page = open_page(model.folder / "run.html")
    assert page.locator("td:first-child").all_text_contents() == [
        candidate.name for candidate in model.provenance.candidates
    ]
    assert page.locator("polyline").count() >= 2
    assert "This model was adapted from model 1," in page.inner_text("body")


def test_report_drops_slice_stacks_when_size_limit_is_exceeded(open_page, results, output_directory, monkeypatch):
    stack_sizes = [report_builder.count_image_bytes(case.planes) for case in read_report(output_directory).cases]
    monkeypatch.setattr(report_builder, "_KEY_SLICE_BYTES", 0)
    monkeypatch.setattr(report_builder, "MAX_IMAGE_BYTES", sum(stack_sizes) - stack_sizes[-1] // 2)
    results.target.predict(results.root / "images", output_directory)
    slice_counts = [len(case.planes[0].slice_positions) for case in read_report(output_directory).cases]
    assert slice_counts[0] > 1 == slice_counts[-1]
    page = open_page(output_directory / "report.html")
    page.locator(".case").last.click()
    assert page.is_visible("#size-limit-notice")


def test_identity_and_notices_are_shown_as_text(open_page, output_directory):
    previous_header = list(read_csv_rows(output_directory)[0])
    report = read_report(output_directory)
    identity = ScanIdentity(patient_id=INJECTION_NAME, accession_number="007", study_date="20260131")
    cases = (report.cases[0].model_copy(update={"identity": identity}), *report.cases[1:])
    page_path = write_report(report.model_copy(update={"cases": cases, "notices": ("<i>Drift",)}), output_directory)
    assert not (output_directory / "earlier").exists()

    first_row, second_row, *_ = read_csv_rows(output_directory)
    assert list(first_row) == [*previous_header, *ScanIdentity.model_fields]
    assert (first_row["patient_id"], first_row["accession_number"]) == (f"'{INJECTION_NAME}", "007")
    assert second_row["patient_id"] == ""
    page = open_page(page_path)
    assert page.text_content(".site-notice") == "Warning: <i>Drift"
    expected = f"Patient ID: {INJECTION_NAME} · Accession number: 007 · Study date: 2026-01-31"
    assert page.text_content("#identity") == expected
    page.fill("#search", "007")
    assert list_visible_cases(page) == [cases[0].name]


def update_quality(case, **update):
    return case.model_copy(update={"quality": case.quality.model_copy(update=update)})


def write_modified_report(output_directory, **update):
    return write_report(read_report(output_directory).model_copy(update=update), output_directory)


def read_structure_column(page, heading):
    return page.locator(f'#structures td[data-heading="{heading}"]').all_text_contents()


def parse_volumes(page):
    return [float(re.match("[0-9,.]+", text)[0].replace(",", "")) for text in read_structure_column(page, "Volume, mL")]


def read_outlines(page):
    page.wait_for_selector("#planes figure[aria-busy=true]", state="detached")
    return page.locator("canvas").first.evaluate("canvas => canvas.toDataURL()")


def test_back_restores_the_controls_with_their_outlines_and_list(open_page, output_directory, tmp_path):
    cases = [
        update_quality(case, reasons=("label_1 is unstable",) if case.name in ("b9", "b10") else ())
        for case in read_report(output_directory).cases
    ]
    # The two models can agree on a slice, so the unadapted outlines are replaced by those of another plane.
    axial, coronal, _ = cases[-1].planes
    planes = (axial.model_copy(update={"baseline_overlay_uri": coronal.adapted_overlay_uri}),)
    cases = tuple(case.model_copy(update={"planes": planes}) for case in cases)
    page = open_page(write_modified_report(output_directory, cases=cases))
    page.check("#only-flagged")
    page.click("[data-key=name]")
    page.locator(".case:visible").last.click()
    adapted_outlines = read_outlines(page)
    page.check("[value=before]")
    expected = (read_outlines(page), page.inner_text("main"))
    assert expected[0] != adapted_outlines
    (tmp_path / "other.html").write_text("<p>Another page")
    open_page(tmp_path / "other.html").go_back()
    assert (page.is_checked("[value=before]"), page.is_checked("#only-flagged")) == (True, True)
    assert (read_outlines(page), page.inner_text("main")) == expected
    assert len(list_visible_cases(page)) == 2


def test_table_follows_the_outlines_and_arrow_keys_step_through_slices(open_page, output_directory):
    report = read_report(output_directory)
    case = find_case(report, "b9")
    baseline = case.baseline.model_copy(update={"volumes_ml": (11.0, 22.0)})
    page = open_page(write_modified_report(output_directory, cases=(case.model_copy(update={"baseline": baseline}),)))
    assert parse_volumes(page) == pytest.approx(list(case.quality.volumes_ml.values()), abs=0.5)
    slider = page.locator("#planes input").first
    for selector in ("[value=before]", "#only-flagged", "[data-key=name]"):
        page.dblclick(selector)
        slice_index = int(slider.input_value())
        page.keyboard.press("ArrowLeft")
        assert (int(slider.input_value()), page.is_checked("[value=before]")) == (slice_index - 1, True)
    assert page.text_content("#structures caption") == "Before adaptation"
    assert parse_volumes(page) == [11, 22] + [0] * (len(report.structures) - 2)
    assert read_structure_column(page, "Quality score") == []


def test_rounded_source_statistics_are_approximate_and_the_triangle_means_only_review(open_page, output_directory):
    report = read_report(output_directory)
    structures = [
        legend.model_copy(update={"reference_volumes_ml": (50.0, 71.0, 100.82)}) for legend in report.structures
    ]
    volumes_ml = {"label_1": 45.0, "label_2": 130.0}
    case = update_quality(report.cases[0], reasons=(), volumes_ml=volumes_ml)
    page = open_page(write_modified_report(output_directory, cases=(case,), structures=tuple(structures)))
    assert read_structure_column(page, "Volume, mL")[:2] == ["45", "130above range"]
    assert read_structure_column(page, "Source's range")[0] == "≈ 43–120"
    assert "for privacy" in page.inner_text("#range-note")
    assert "No flag" in page.inner_text("main")
    assert not re.search("▲|71", page.inner_text("main").replace(page.inner_text("#planes"), ""))


def test_search_ignores_case_accents_and_separators(open_page, output_directory):
    cases = read_report(output_directory).cases
    cases = (
        update_quality(cases[0], reasons=("left_atrium is unusually large",), structures={"left_atrium": 50.0}),
        update_quality(cases[1], reasons=("aorta is unstable",), structures={"left_atrium": 90.0, "aorta": 1.0}),
        update_quality(cases[2], reasons=()).model_copy(update={"name": "Müller-01"}),
    )
    page = open_page(write_modified_report(output_directory, cases=cases))
    assert page.text_content("#reasons") == "▲ The left atrium contour is larger than expected."
    for query, expected_cases in (("muller_01", cases[2:]), ("spleen", ()), (" Left  atrium", cases[:2])):
        page.fill("#search", query)
        assert list_visible_cases(page) == [case.name for case in expected_cases]
        assert page.is_visible("#viewer") == bool(expected_cases)
    page.check("#only-flagged")
    assert list_visible_cases(page) == [cases[0].name]


def test_printing_keeps_every_case_and_failed_scan(open_page, output_directory):
    case = read_report(output_directory).cases[0].model_copy(update={"planes": (), "baseline": None})
    cases = tuple(case.model_copy(update={"name": f"case{index}"}) for index in range(60))
    problems = tuple(f"<i>scan{index} cannot be read" for index in range(20))
    page = open_page(write_modified_report(output_directory, cases=cases, problems=problems))
    assert page.text_content("#problems summary") == "20 scan(s) could not be segmented"
    assert page.locator("#problems li").all_text_contents() == list(problems)
    assert page.evaluate(LIST_CLIPPED_ELEMENTS)
    page.emulate_media(media="print")
    assert page.evaluate(LIST_CLIPPED_ELEMENTS) == []
    assert page.evaluate("getComputedStyle(document.body).color") == "rgb(0, 0, 0)"
    assert len(re.findall(rb"/Type /Page\b", page.pdf())) >= 3


def test_report_of_only_failed_scans_lists_them(open_page, results):
    (results.root / "broken.nii.gz").write_bytes(b"not an image")
    page = open_page(results.target.predict(results.root / "broken.nii.gz", results.root / "failed").report)
    page.keyboard.press("n")
    assert "broken" in page.inner_text("#problems li")
    assert page.is_hidden("main")


def test_no_column_is_cut_off_and_the_case_name_stays_in_view(open_page, results):
    segbridge.evaluate(results.output_directory, results.root / "labels", report=True)
    report = read_report(results.output_directory)
    names = [structure.name for structure in report.structures]
    case = update_quality(
        find_case(report, "b9"),
        expected_dice=ESTIMATE,
        structure_expected_dice=dict.fromkeys(names, ESTIMATE),
        removed_ml=dict.fromkeys(names, 1234.0),
    )
    other_case = report.cases[0].model_copy(update={"name": "1.2.840." * 12})
    page = open_page(write_modified_report(results.output_directory, cases=(case, other_case)))
    assert f"before adaptation it was {report.compute_mean_baseline_dice(case):.1f}" in page.inner_text("#true-dice")
    assert read_structure_column(page, "True Dice before")[0] == f"{case.baseline_dice['label_1']:.0f}"
    for width in (360, 480, 600, 690, 750, 1000, 1250, 1400):
        page.set_viewport_size({"width": width, "height": 400})
        assert page.evaluate(LIST_OVERFLOWING_ELEMENTS) == [], width
        page.locator("#structures tr").last.scroll_into_view_if_needed()
        assert 0 <= page.locator("#case-name").bounding_box()["y"] < 100, width


def test_mixed_models_show_an_estimate_only_where_the_model_is_calibrated(open_page, output_directory):
    first, second, *_ = read_report(output_directory).cases
    calibrated = update_quality(
        first, score=84.2, expected_dice=ESTIMATE, structure_expected_dice={"label_1": ESTIMATE}
    )
    planes = tuple(plane.model_copy(update={"baseline_overlay_uri": None}) for plane in second.planes)
    uncalibrated = second.model_copy(update={"model_number": 1, "planes": planes, "baseline": None})
    page = open_page(write_modified_report(output_directory, cases=(calibrated, uncalibrated)))
    assert "The model of 1 case(s) is uncalibrated" in page.inner_text("header")
    assert "an estimate of 84 (80% interval 76 to 90)" in page.inner_text("#case-estimate")
    assert read_structure_column(page, "Expected Dice (estimate)")[:2] == ["84 (76–90)", "–"]
    assert page.locator("#cases td:nth-child(2)").all_text_contents() == ["84 (76–90)", "–"]
    page.keyboard.press("b")
    page.keyboard.press("n")
    assert page.text_content("#case-name") == f"{second.name} (model 1)"
    assert (page.is_checked("[value=after]"), page.is_visible("#baseline-option")) == (True, False)
    assert "uncalibrated" in page.inner_text("#viewer")
    assert not re.search("Dice|accura|range", page.inner_text("#viewer"))
    columns = ("expected_dice", "expected_dice_lower_80", "label_1_expected_dice_upper_80")
    rows = [[row[column] for column in columns] for row in read_csv_rows(output_directory)]
    assert rows == [["84.2", "75.6", "90.1"], ["", "", ""]]


def test_raster_image_has_one_view_and_no_volumes(open_page, results):
    pixels = np.asarray(nibabel.load(results.root / "images/b9.nii.gz").dataobj)[..., 9].T + 1100
    Image.fromarray(pixels.astype(np.uint16)).save(results.root / "chest.png")
    page = open_page(results.target.predict(results.root / "chest.png", results.root / "raster").report)
    for key in ("ArrowRight", "b", "b"):
        page.keyboard.press(key)
        assert not re.search("mL|mm|range|keep this page small", page.inner_text("#viewer"))
    assert page.locator("#planes figure").all_inner_texts() == ["Picture"]
    assert page.is_hidden("#planes input")


@pytest.mark.parametrize("width", [700, 1500])
def test_touching_structures_have_the_legend_colors_on_screen(open_page, output_directory, width):
    label_map = np.zeros((1, 90, 90), np.uint8)
    label_map[:, 10:80, 5:30], label_map[:, 10:80, 30:60], label_map[:, 10:80, 60:85] = 1, 8, 2
    geometry = Geometry(label_map.shape, np.eye(4), has_physical_spacing=False)
    planes = render_views(np.zeros(label_map.shape), label_map, None, geometry).stacks * 3
    case = update_quality(read_report(output_directory).cases[0], structures=dict.fromkeys("abcdefgh", 90.0))
    page = open_page(write_modified_report(output_directory, cases=(case.model_copy(update={"planes": planes}),)))
    page.set_viewport_size({"width": width, "height": 900})
    page.evaluate("new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
    read_outlines(page)
    swatch_colors = page.locator(".swatch").evaluate_all("swatches => swatches.map(swatch => swatch.style.background)")
    legend = {tuple(map(int, re.findall(r"\d+", swatch_colors[index]))): name for index, name in enumerate("ab-----h")}
    pixels = np.asarray(Image.open(io.BytesIO(page.locator(".frame").first.screenshot())).convert("RGB"))[3:-3, 3:-3]
    crossings = [
        "".join(legend.get(tuple(color), "?") if max(color) > 8 else " " for color in line.tolist())
        for line in (pixels[len(pixels) // 2], pixels[:, len(pixels) // 2])
    ]
    # Across the three structures, each of the six boundaries is one line of its legend color, between dark pixels.
    boundaries = [re.sub(r"(.)\1+", r"\1", line).split() for line in crossings]
    assert list("aahhbb") in boundaries or list("bbhhaa") in boundaries


def test_corrected_case_shows_its_reader_volumes_and_the_verified_accuracy(open_page, results):
    labels = results.read_labels("labels", "b9")
    labels[:, :, 8:] = 0
    results.add_revision("b9", "accepted", labels, reader="<i>Reader {date}")
    results.add_revision("noise", "accepted")
    results.refresh_report()
    page = open_page(results.output_directory / "report.html")
    page.fill("#search", "corrected by <i>reader")
    assert list_visible_cases(page) == ["b9"]
    assert page.text_content("#review").startswith("Corrected by <i>Reader {date} on 20")
    assert page.text_content("#structures caption") == "Corrected"
    assert parse_volumes(page)[0] == pytest.approx(results.compute_volume_ml(labels == 1), abs=0.5)
    corrected_outlines = read_outlines(page)
    page.check("[value=after]")
    predicted = results.read_labels("out", "b9")
    assert parse_volumes(page)[0] == pytest.approx(results.compute_volume_ml(predicted == 1), abs=0.5)
    assert read_outlines(page) != corrected_outlines
    assert re.search(r"95% interval .* 2 reviewed cases.* 2 chosen by a reader", page.inner_text("#verified-accuracy"))
    page.fill("#search", "noise")
    assert "▲" not in page.inner_text("main")
    row = next(row for row in read_csv_rows(results.output_directory) if row["case"] == "b9")
    assert (row["review_status"], row["reader"]) == ("corrected", "<i>Reader {date}")
