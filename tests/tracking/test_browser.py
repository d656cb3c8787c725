import shutil
import socket

import pytest

from kexp.errors import KexpError
from kexp.tracking.viewer import viewer

pytestmark = pytest.mark.full
PATIENCE_MS = 90_000


def test_the_printed_links_show_the_table_the_summary_the_report_and_the_sources(store, record_search, markup):
    from playwright.sync_api import expect, sync_playwright

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    other, run = record_search(store), record_search(store)
    expect.set_options(timeout=PATIENCE_MS)
    with viewer(store, port) as (table, _), sync_playwright() as playwright:
        with pytest.raises(KexpError, match="in use"), viewer(store, port):
            pass
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1900, "height": 900})
        page.set_default_timeout(PATIENCE_MS)
        dialogs = []
        page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))

        page.goto(table)
        expect(page.get_by_role("gridcell", name="promoted")).to_have_count(2)
        for column in ("verdict", "speedup/eager", "op", "shape", "dtype", "device"):
            expect(page.get_by_role("columnheader").get_by_text(column, exact=True)).to_be_visible()

        page.goto(f'http://127.0.0.1:{port}/#/compare-runs?runs=["{other.id}","{run.id}"]&experiments=["1"]')
        expect(page.get_by_text("Comparing 2 Runs")).to_be_visible()

        address, _, query = run.link.replace(":5000", f":{port}").partition("?")
        page.goto(f"{address}?{query}")
        expect(page.get_by_text("Promoted: 2.00x [1.90, 2.10] over eager")).to_be_visible()
        expect(page.get_by_role("cell").get_by_text(f"{markup} It held.")).to_be_attached()

        page.goto(f"{address}/artifacts/report.html?{query}")
        expect(page.frame_locator("iframe").get_by_role("heading", name="Paired samples")).to_be_visible()
        expect(page.frame_locator("iframe").get_by_text(markup).first).to_be_visible()

        source = next(run.sources.glob("*/sum.cpp")).relative_to(run.folder)
        page.goto(f"{address}/artifacts/{source}.txt?{query}")
        page.reload()  # the page reads the artifact's path only when it loads
        expect(page.get_by_text("float sum;")).to_be_visible()
        assert not dialogs
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", port)) != 0


def test_a_laptop_shows_each_verdict_and_speedup_without_scrolling_and_compares_the_speedup_first(store, record_edit):
    from playwright.sync_api import expect, sync_playwright

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    runs = [record_edit(store, *edit) for edit in [("promoted", 2.0), ("rejected", None), ("rejected", 1.5, 1)]]
    expect.set_options(timeout=PATIENCE_MS)
    with viewer(store, port) as (table, _), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for width in (1600, 1366):
            page = browser.new_page(viewport={"width": width, "height": 768})  # with a profile of its own
            page.set_default_timeout(PATIENCE_MS)
            page.goto(table)
            for text in ("promoted", "WRONG", "rejected", "2.00x [1.90, 2.10]"):
                expect(page.get_by_role("gridcell", name=text, exact=True)).to_be_in_viewport(ratio=0.95)

        page.goto(f"{table}&compareRunsMode=CHART")
        expect(page.get_by_text("best/speedup", exact=True).first).to_be_in_viewport()
        expect(page.get_by_role("heading").filter(has_text="best/").first).to_have_text("best/speedup")
        page.goto(f'http://127.0.0.1:{port}/#/compare-runs?runs=["{runs[0].id}","{runs[2].id}"]&experiments=["1"]')
        expect(page.get_by_text("Comparing 2 Runs")).to_be_visible()
        expect(page.get_by_text("best/speedup", exact=True).first).to_be_in_viewport()

        page.goto(runs[-1].study_link.replace(":5000", f":{port}"))
        page.reload()
        expect(page.frame_locator("iframe").get_by_text("Alpha spent: 0.0005 of 0.001")).to_be_visible()
