"""page.py ACTION FILE: opens a report in headless Chromium, acts as a reader would, and prints what happened as JSON."""

import json
import shutil
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
WINDOW = {"width": 1320, "height": 860}
DRAWN = "#range[data-to]"


def settle(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def timeline(page):
    settle(page)
    return {key: float(value) for key, value in page.eval_on_selector("#range", "it => ({...it.dataset})").items()}


def is_on_screen(page, selector):
    box = page.locator(selector).first.bounding_box()
    return box is not None and 0 <= box["y"] < WINDOW["height"]


def zoom(page):
    page.wait_for_selector(DRAWN)
    views = {"whole": timeline(page)}
    page.click("#zoom-in")
    views["button"] = timeline(page)
    page.click("#zoom-all")
    canvas = page.locator("#lanes canvas")
    canvas.drag_to(canvas, source_position={"x": 400, "y": 50}, target_position={"x": 700, "y": 50})
    views["dragged"] = timeline(page)
    views["tips"] = []
    for x in range(100, 700, 12):
        canvas.hover(position={"x": x, "y": 110})
        views["tips"].append(page.text_content("#tip"))
    frame = page.locator(".flame button", has_text="dawdle").first
    views["frame"] = [frame.bounding_box()["width"]]
    frame.click()
    views["frame"] += [frame.bounding_box()["width"], page.locator(".flame").first.bounding_box()["width"]]
    return views


def sort(page):
    orders = []
    for _ in range(2):
        page.locator("#calls th", has_text="time").click()
        cells = page.locator("#calls td:nth-child(5)").all()
        orders.append([float(cell.get_attribute("data-value")) for cell in cells])
    return orders


def explore(page):
    facts = {"zoom": zoom(page), "sorted": sort(page), "evidence": {}}
    for link in page.locator(".finding").first.locator(".evidence a").all():
        link.click()
        settle(page)
        facts["evidence"][link.inner_text()] = {
            "on_screen": is_on_screen(page, ":target"),
            "text": page.inner_text(":target"),
        }
    brightness = "getComputedStyle(document.body).backgroundColor.match(/\\d+/g).reduce((a, b) => a + +b, 0)"
    for scheme in ["light", "dark"]:
        page.emulate_media(color_scheme=scheme)
        facts[scheme] = page.evaluate(brightness)
    return facts | read(page)


def read(page):
    page.wait_for_selector(DRAWN)
    targets = page.eval_on_selector_all("a", "all => all.map((it) => it.getAttribute('href'))")
    return {
        "text": page.text_content("main"),
        "dead_links": [it for it in set(targets) if page.locator(it).count() != 1],
        "elements": sorted(set(page.eval_on_selector_all("*", "all => all.map((it) => it.localName)"))),
        "estimates": page.locator("#efficiency .estimate").count(),
    }


def first_screen(page):
    parts = [".verdict", ".tree", ".finding"]
    return {part: page.locator(part).first.inner_text() for part in parts if is_on_screen(page, part)}


def drawn(page):
    page.wait_for_selector(DRAWN)
    settle(page)
    return {}


def main():
    action = {it.__name__: it for it in [explore, read, first_screen, drawn]}[sys.argv[1]]
    address, errors, requests = Path(sys.argv[2]).resolve().as_uri(), [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport=WINDOW, java_script_enabled=action is not first_screen, offline=True)
        page.on("console", lambda it: errors.append(it.text))
        page.on("pageerror", lambda it: errors.append(str(it)))
        page.on("dialog", lambda it: errors.append(it.message))
        page.on("request", lambda it: requests.append(it.url))
        start = time.monotonic()
        page.goto(address)
        facts = action(page)
        facts |= {"seconds": time.monotonic() - start, "errors": errors}
        print(json.dumps(facts | {"requests": [it for it in requests if it != address]}))


main()
