// The bar at the top: the sections, the one that is being read, and the theme.

import { recall, remember, rememberPlace } from "./address.js";
import { find } from "./dom.js";

const navigation = find("nav", HTMLElement);
const menu = find("#menu", HTMLSelectElement);

function currentTarget() {
  return document.getElementById(location.hash.slice(1));
}

/** For when all is drawn, and so has its height. */
export function revealTarget() {
  const target = currentTarget();
  const file = target?.closest("details");
  if (file) file.open = true;
  target?.scrollIntoView({ block: file ? "center" : "start" });
}

function followScrolling() {
  const sections = [...document.querySelectorAll("main > *")];
  const top = navigation.offsetHeight;
  const target = currentTarget();
  const box = target?.getBoundingClientRect();
  // The last sections cannot reach the top, and a line of source is put in the middle.
  const isAtTarget =
    target &&
    box &&
    box.top >= top - 20 &&
    box.top < innerHeight * (scrollY + innerHeight + 2 >= document.body.scrollHeight || !sections.includes(target) ? 1 : 0.3);
  const current = isAtTarget ? target.closest("main > *") : sections.find((it) => it.getBoundingClientRect().bottom > top + 60);
  if (!current) return;
  if (!isAtTarget) rememberPlace(current === sections[0] ? "" : current.id);
  menu.value = current.id;
  for (const link of navigation.querySelectorAll("a")) link.ariaCurrent = String(link.hash === `#${current.id}`);
}

export function startNavigation() {
  const root = document.documentElement;
  root.classList.add("has-script");
  history.scrollRestoration = "manual";
  if (["light", "dark"].includes(recall("theme"))) root.dataset.theme = recall("theme");
  find("#theme", HTMLElement).addEventListener("click", () => {
    const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    root.dataset.theme = (root.dataset.theme ?? preferred) === "dark" ? "light" : "dark";
    remember("theme", root.dataset.theme);
    dispatchEvent(new Event("resize"));
  });
  menu.addEventListener("change", () => (location.hash = menu.value));
  new ResizeObserver(() => (root.style.scrollPaddingTop = `${navigation.offsetHeight + 12}px`)).observe(navigation);
  addEventListener("hashchange", revealTarget);
  addEventListener("scrollend", followScrolling);
}
