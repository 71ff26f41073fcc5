// The pages work without this script. It fills in a personal link, keeps a page current and stops double clicks.

function takeLink() {
  const field = document.getElementById("link");
  if (!field || !location.hash.startsWith("#cw_")) return;
  field.value = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
  document.getElementById("without-link").hidden = true;
  document.getElementById("with-link").hidden = false;
  document.getElementById("sign-in").focus();
}

// Loads the page again every `data-live` seconds, and replaces that element. What was open or focused stays so.
async function keepCurrent(live) {
  let loaded = live.outerHTML;
  while (live.dataset.live) {
    await new Promise((wake) => setTimeout(wake, live.dataset.live * 1000));
    if (document.hidden || !getSelection().isCollapsed) continue;
    const response = await fetch(location.href).catch(() => null);
    if ([401, 403, 404].includes(response?.status)) return location.reload();
    const html = response?.ok ? await response.text().catch(() => "") : "";
    const fresh = new DOMParser().parseFromString(html, "text/html").getElementById(live.id);
    document.body.classList.toggle("stale", !fresh);
    if (!fresh || fresh.outerHTML === loaded) continue;
    loaded = fresh.outerHTML;
    const focused = document.activeElement.id;
    const opened = [...live.querySelectorAll("details[id][open]")].map((each) => each.id);
    live.replaceWith(fresh);
    live = fresh;
    for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
    document.getElementById(focused)?.focus({ preventScroll: true });
  }
}

addEventListener("submit", (event) => {
  if (event.target.ariaBusy) event.preventDefault();
  event.target.ariaBusy = "true";
});
// The Back button restores a page as it was left.
addEventListener("pageshow", () => [...document.forms].forEach((form) => (form.ariaBusy = null)));
addEventListener("hashchange", takeLink);
takeLink();
document.querySelectorAll("[data-live]").forEach(keepCurrent);
