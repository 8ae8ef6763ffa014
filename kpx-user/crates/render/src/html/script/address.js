// Keeps what the reader sees in the page's address, so that a reload or a link shows the same.

/** Browsers refuse more than a few changes a second. */
const ADDRESS_PAUSE_MS = 300;

const address = new URL(location.href);
let addressTimer = 0;
let isAddressStale = false;
let knownHash = location.hash;
addEventListener("hashchange", followLink);

function followLink() {
  if (location.hash !== knownHash) address.hash = knownHash = location.hash;
}

function writeAddress() {
  // A link's target is in the address before its event comes.
  followLink();
  isAddressStale = addressTimer !== 0;
  if (isAddressStale || address.href === location.href) return;
  history.replaceState(null, "", address);
  knownHash = location.hash;
  addressTimer = setTimeout(() => {
    addressTimer = 0;
    if (isAddressStale) writeAddress();
  }, ADDRESS_PAUSE_MS);
}

/** @param {string} key */
export function recall(key) {
  return address.searchParams.get(key) ?? "";
}

/**
 * @param {string} key
 * @param {string} value Empty for the default.
 */
export function remember(key, value) {
  if (value) address.searchParams.set(key, value);
  else address.searchParams.delete(key);
  writeAddress();
}

/** @param {string} id */
export function rememberPlace(id) {
  address.hash = id;
  writeAddress();
}

/** @param {string} key */
export function recallSpan(key) {
  const [from, to] = recall(key).split("-").map(Number);
  return from < to ? { from, to } : null;
}

/**
 * @param {string} key
 * @param {{from: number, to: number} | null} span
 */
export function rememberSpan(key, span) {
  remember(key, span ? `${Math.round(span.from)}-${Math.round(span.to)}` : "");
}
