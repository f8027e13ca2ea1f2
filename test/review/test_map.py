"""Browser tests of the review's map: numbers, legend, coordinates and gestures."""

from contextlib import closing

import numpy as np
import pytest
import shapely

from misfit_ros.frames import Camera
from misfit_ros.geolocation import GeoPosition
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.review.coverage_map import CameraTotals, MapReport
from misfit_ros.review.geojson import COLOURS, build_feature, convert_to_geodetic_parts
from misfit_ros.review.track_store import TrackSample, TrackStore

expect = pytest.importorskip("playwright.sync_api").expect
ORIGIN = EnuOrigin(-61.5, 179.999)  # the map spans the antimeridian
TARGETS_M = {7: (-80.0, 60.0), 12: (90.0, -70.0)}


@pytest.fixture
def page(open_page, write_minimal_page, tmp_path):
    """Open a phone-sized page of TARGETS_M in a 300 m square, with a thermal gap in its middle."""
    square, gap = shapely.box(-150, -150, 150, 150), shapely.box(-30, -30, 30, 30)
    gap_properties = {"number": 1, "latitude_deg": ORIGIN.latitude_deg, "longitude_deg": ORIGIN.longitude_deg}
    features = [
        build_feature(part, layer, "", COLOURS[kind], {"layer": layer, "camera": camera, **gap_properties})
        for layer, kind, camera, shape in (
            ("covered", "covered", "thermal", square - gap),
            ("gaps", "gaps", "thermal", gap),
            ("visible_covered", "covered", "visible", square),
        )
        for part in convert_to_geodetic_parts(shape, ORIGIN)
    ]
    totals = {Camera.THERMAL: CameraTotals(8.64, 0.36, 0, 0), Camera.VISIBLE: CameraTotals(9, 0, 0, 0)}
    with closing(TrackStore()) as store:
        for target_id, offset_m in TARGETS_M.items():
            sample = TrackSample(target_id, 0.5, 0, 0, "", 0.0, 0.0, True, True, None, boxes=((0.5,) * 4,) * 2)
            position = GeoPosition(*ORIGIN.convert_to_geodetic(np.array(offset_m)).tolist(), 9.0, "terrain")
            store.add_sample(sample, target_id, position)
        write_minimal_page(tmp_path / "index.html", store, 2, MapReport(features, totals, None))
    viewport = {"width": 360, "height": 640}
    page = open_page((tmp_path / "index.html").as_uri(), viewport=viewport, has_touch=True, is_mobile=True)
    page.locator("#map").scroll_into_view_if_needed()
    expect(page.locator(".map-entry-label")).to_have_text(["#7", "#12"])
    return page


def locate_gap(page):
    """Return the drawn gap's centre in viewport pixels, and the map's scale in pixels per metre."""
    box = page.evaluate("""async () => {
        await new Promise(requestAnimationFrame);
        const gap = document.querySelector("[data-layer=gaps]"), {x, y, width, height} = gap.getBBox();
        return [[x, y], [x + width, y + height]].map(([x, y]) => new DOMPoint(x, y).matrixTransform(gap.getScreenCTM()))
            .map(({x, y}) => [x, y]);
    }""")
    return np.mean(box, axis=0), (box[1][0] - box[0][0]) / 60


def drag_touches(page, starts, ends):
    """Move one finger from each of `starts` to its point in `ends`, through the browser's own input pipeline."""
    session = page.context.new_cdp_session(page)
    for event_type, fraction in (("touchStart", 0), ("touchMove", 0.5), ("touchMove", 1)):
        points = np.add(starts, fraction * np.subtract(ends, starts)).tolist()
        touches = [{"id": index, "x": x, "y": y} for index, (x, y) in enumerate(points)]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": touches})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_map_shows_coordinates_legend_and_each_camera(page):
    centre, scale = locate_gap(page)
    page.touchscreen.tap(*centre + scale * np.array([20, 20]))
    expect(page.locator("#map-position")).to_contain_text("(WGS 84). gaps")
    position = map(float, page.text_content("#map-position").partition(" (")[0].split(","))
    assert ORIGIN.convert_to_enu(*position) == pytest.approx([20, -20], abs=2)
    scale_m = float(page.text_content("#scale").removesuffix(" m"))
    assert page.locator("#scale").bounding_box()["width"] == pytest.approx(scale_m * scale, rel=0.01)
    latitude_label = page.locator("#map-graticule text", has_text="-61.500°").bounding_box()
    assert latitude_label["y"] + latitude_label["height"] == pytest.approx(centre[1], abs=3)

    legend_colour = (
        page.locator("#map-legend li", has_text="Gap").locator("span").evaluate("e => getComputedStyle(e).color")
    )
    expect(page.locator("[data-layer=gaps]")).to_have_css("fill", legend_colour)
    page.get_by_label("Visible covered 9.00 ha and missed 0.00 ha").check()
    assert set(page.eval_on_selector_all("[data-layer]:visible", "all => all.map(e => e.dataset.layer)")) == {
        "visible_covered"
    }
    assert page.text_content("#map-position").endswith("(WGS 84).")
    assert page.locator(".map-gap-label").count() == 0 and "missed 0.36 ha" in page.inner_text("#map-cameras")


def test_map_pans_pinches_and_opens_tapped_target(page):
    centre, scale = locate_gap(page)
    scroll_y = page.evaluate("scrollY")
    pin = centre + scale * np.multiply(TARGETS_M[12], (1, -1))
    drag_touches(page, [pin], [pin - (50, 60)])
    panned_centre, panned_scale = locate_gap(page)
    assert panned_centre == pytest.approx(centre - (50, 60), abs=1) and panned_scale == pytest.approx(scale)

    pin -= (50, 60)
    drag_touches(page, [pin - (30, 0), pin + np.array([30, 0])], [pin - (90, 0), pin + np.array([90, 0])])
    zoomed_centre, zoomed_scale = locate_gap(page)
    assert zoomed_scale == pytest.approx(3 * scale, rel=0.02)
    assert zoomed_centre == pytest.approx(pin + 3 * (panned_centre - pin), abs=4)
    assert page.evaluate("[scrollY, visualViewport.scale, document.querySelector('#detail').open]") == [
        scroll_y,
        1,
        False,
    ]

    page.touchscreen.tap(*pin + np.array([12, 12]))
    expect(page.locator("#detail-title")).to_contain_text("#12")
    page.keyboard.press("u")
    page.keyboard.press("Escape")
    expect(page.locator(".map-dot[data-kind=unsure]")).to_have_attribute("color", COLOURS["unsure"])
