import json
import shutil

import pytest
from selenium.webdriver.common.by import By

import sffda
from tests.browser import chromium
from tests.helpers import GENTLE, MASKS, command
from tests.shapes import SHAPES

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>$\\bad{$"


@pytest.fixture(scope="module")
def browser():
    with chromium() as chrome:
        yield chrome


def opened(browser, page):
    browser.get(page.as_uri())
    images = browser.execute_script("return [...document.images].map(i => [i.src.slice(0, 5), i.naturalWidth > 0])")
    assert len(images) > 30 and all(image == ["data:", True] for image in images)
    assert browser.get_log("browser") == []
    return [heading.text for heading in browser.find_elements(By.TAG_NAME, "h2")], browser.find_element(
        By.TAG_NAME, "body"
    ).text


def test_the_page_shows_a_run_and_its_users_text_as_text(browser, clip, photos, captions, tmp_path):
    rows = [json.loads(line) for line in captions.read_text().split("\n")]
    (tmp_path / "c.json").write_text(
        json.dumps({row["file_name"]: f"{row['caption']} <script>alert(1)</script>" for row in rows})
    )
    classes = {MARKUP if shape == "cross" else shape: shape for shape in SHAPES}
    options = {"classes": classes, "captions": tmp_path / "c.json", "track_drift": True, "evaluate_every": 1}
    result = sffda.adapt(photos, model=clip, method="dssg-pac", batch_size=8, output=tmp_path / "out", **options)
    command("report", tmp_path / "out")

    headings, text = opened(browser, tmp_path / "out/report.html")
    assert {"Images whose label changed", "Class counts and confusion", "The worst captions", "Risk certificate"} < set(
        headings
    )
    assert len(browser.find_elements(By.CSS_SELECTOR, "[alt='Training curve']")) == 5
    assert MARKUP in text and "<script>alert(1)</script>" in text
    assert browser.title == "sffda report: dssg-pac" and not browser.find_elements(By.TAG_NAME, "script")
    assert f"{result.metrics['changed']} of 40 answers differ" in text and str(tmp_path) not in browser.page_source


def test_the_page_is_useful_without_labels_and_shows_dpcs_masks(browser, clip, source, photos, tmp_path):
    (tmp_path / "flat").mkdir()
    for file in photos.glob("*/*"):
        shutil.copy(file, tmp_path / "flat")
    options = {"method": "dpc", "source_model": source, **GENTLE, **MASKS}
    sffda.adapt(tmp_path / "flat", model=clip, output=tmp_path / "out", **options)
    (tmp_path / "flat").rename(tmp_path / "moved")
    headings, text = opened(browser, sffda.report(tmp_path / "out", tmp_path / "moved", output=tmp_path / "page.html"))
    assert {"Class counts", "The least certain images", "The embeddings, by t-SNE", "DPC's masks"} < set(headings)
    assert "not trusted" in text and "Estimated accuracy" in text and "Measured on" not in text


def test_a_report_of_other_images_is_refused(clip, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "photos")
    sffda.adapt(tmp_path / "photos", model=clip, output=tmp_path / "out")
    shutil.copy(photos / "cross/001.png", tmp_path / "photos/circle/new.png")
    assert "The least certain images" in sffda.report(tmp_path / "out").read_text("utf-8")
    shutil.copy(photos / "cross/001.png", tmp_path / "photos/circle/000.png")
    with pytest.raises(sffda.UserError, match="some have changed or gone"):
        sffda.report(tmp_path / "out")
    with pytest.raises(sffda.UserError, match="holds no finished run"):
        sffda.report(tmp_path)
