"""page.py ACTION FILE: opens a report in headless Chromium, acts as a reader would, and prints what happened as JSON."""

import json
import re
import shutil
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
WINDOW = {"width": 1320, "height": 860}
LABELS = 84
DRAWN = "#range[data-to]"


def settle(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def timeline(page):
    settle(page)
    return {key: float(value) for key, value in page.eval_on_selector("#range", "it => ({...it.dataset})").items()}


def is_on_screen(page, selector):
    box = page.locator(selector).first.bounding_box()
    return box is not None and 0 <= box["y"] < WINDOW["height"]


def tips_along(page, y, step=24):
    box = page.locator("#lanes canvas").bounding_box()
    tips = set()
    for x in range(100, 400, step):
        page.mouse.move(box["x"] + x, box["y"] + y)
        tips.add(page.text_content("#tip"))
    return sorted(tips)


def zoom(page):
    page.wait_for_selector(DRAWN)
    views = {"whole": timeline(page)}
    page.click("#zoom-in")
    views["button"] = timeline(page)
    page.click("#zoom-all")
    canvas = page.locator("#lanes canvas")
    canvas.drag_to(canvas, source_position={"x": 400, "y": 50}, target_position={"x": 700, "y": 50})
    views["dragged"] = timeline(page)
    page.click("#selection button")
    views["tips"] = tips_along(page, 108) + tips_along(page, 80, step=6)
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
    for link in page.locator(".finding").first.locator(".evidence a:not(.show-me)").all():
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


def seen(page):
    """What a reload or a link has to keep."""
    page.wait_for_selector(DRAWN)
    return timeline(page) | {
        "background": page.evaluate("getComputedStyle(document.body).backgroundColor"),
        "section": page.input_value("#menu") if is_on_screen(page, "#flames") else None,
        "selection": page.inner_text("#selection output"),
        "zoomed": page.inner_text("#on-cpu .zoomed output"),
    }


def use_the_keyboard(page):
    facts = {}
    page.focus(".show-me")
    page.keyboard.press("Enter")
    page.wait_for_selector("#lanes canvas:focus")
    facts["example"] = timeline(page) | {"text": page.inner_text("#example"), "on_screen": is_on_screen(page, "#lanes")}
    for key in ["Escape", "ArrowDown", "n"]:
        page.keyboard.press(key)
    facts["call"] = page.inner_text("#tip")
    page.keyboard.press("Space")
    facts["one_rank"] = {it: page.inner_text(f"#{it}") for it in ["on-cpu", "call-totals", "profile"]}
    page.keyboard.press("Escape")
    page.focus("#on-cpu input")
    page.keyboard.type("refine")
    facts["matches"] = page.inner_text("#on-cpu .matches")
    for key in ["Tab", "ArrowDown", "Enter"]:
        page.keyboard.press(key)
    facts["zoomed"] = [page.locator("#on-cpu .zoomed").is_visible()]
    page.keyboard.press("Escape")
    facts["zoomed"].append(page.locator("#on-cpu .zoomed").is_visible())
    return facts


def point_at_a_thin_call(page):
    """From two pixels away, in the window's last corner."""
    page.locator("#lanes canvas").focus()
    for key in ["ArrowDown", "ArrowUp", "n", "n"]:
        page.keyboard.press(key)
    start_s = float(re.search(r"starts at ([\d.]+) ms", page.inner_text("#tip"))[1]) / 1e3
    page.evaluate("document.querySelector('#lanes').scrollIntoView({block: 'end'})")
    box, whole = page.locator("#lanes canvas").bounding_box(), timeline(page)
    page.mouse.move(box["x"] + LABELS + (box["width"] - LABELS) * start_s * 1e9 / whole["to"] + 2, box["y"] + 35)
    text = page.inner_text("#tip")
    page.mouse.move(box["x"] + box["width"] - 2, box["y"] + box["height"] - 60)
    tip = page.locator("#tip").bounding_box()
    return {"text": text, "fits": tip["x"] + tip["width"] <= WINDOW["width"] and tip["y"] + tip["height"] <= WINDOW["height"]}


def overflowing(page):
    wide = "all => all.filter((it) => it.scrollWidth > it.clientWidth + 1).map((it) => it.closest('[id]')?.id ?? it.localName)"
    found = []
    for width in [960, 640]:
        page.set_viewport_size({"width": width, "height": WINDOW["height"]})
        settle(page)
        found += [f"{it} at {width}" for it in page.eval_on_selector_all("html, nav, .scroll:not(.source *)", wide)]
    return found


def work(page):
    page.wait_for_selector(DRAWN)
    facts = use_the_keyboard(page) | {"thin_call": point_at_a_thin_call(page)}
    canvas = page.locator("#lanes canvas")
    canvas.drag_to(canvas, source_position={"x": 400, "y": 50}, target_position={"x": 700, "y": 50})
    facts["span"] = timeline(page) | {it: page.inner_text(f"#{it}") for it in ["on-cpu", "call-totals"]}
    page.click("#theme")
    page.locator("#on-cpu .flame button", has_text="refine").click()
    page.click("nav a[href='#flames']")
    page.wait_for_url(re.compile("on-cpu=.*#flames"))
    page.wait_for_selector("[href='#flames'][aria-current=true]")
    before = seen(page)
    page.goto(page.url.replace("?", "?sent&"))
    page.wait_for_selector("[href='#flames'][aria-current=true]")
    facts["kept"] = [before, seen(page)]
    page.click("#selection button")
    page.locator("#profile a", has_text="refine").first.click()
    facts["function_line"] = page.inner_text(":target")
    return facts | {"overflowing": overflowing(page)}


def compare(page):
    frame = page.locator("#last-run .flame button").nth(0)
    frame.hover()
    return {"text": page.inner_text("main"), "tip": page.inner_text("#tip"), "dots": page.locator(".lines circle").count(), "overflowing": overflowing(page)}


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
    action = {it.__name__: it for it in [explore, work, compare, read, first_screen, drawn]}[sys.argv[1]]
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
        print(json.dumps(facts | {"requests": [it for it in requests if not it.startswith(address)]}))


main()
