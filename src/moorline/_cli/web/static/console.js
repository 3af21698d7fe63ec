// Pages work without this. With it, an element that has an id and data-refresh="SECONDS" follows
// its namesake in the page's own address, or in data-source, until that has no data-refresh.
"use strict";

const PATIENCE = 10_000;
const failing = new Set();

// Changing only what differs keeps the focus, the scroll position and what is ticked or typed.
function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  updateChildren(old, fresh);
}

// Children with an id are matched by that, and the others in order.
function updateChildren(old, fresh) {
  const named = new Map([...old.children].filter((each) => each.id).map((each) => [each.id, each]));
  const unnamed = [...old.childNodes].filter((each) => !each.id).reverse();
  const children = [...fresh.childNodes].map((each) => {
    const match = each.id ? named.get(each.id) : unnamed.pop();
    if (!match || !isAlike(match, each)) return each;
    update(match, each);
    return match;
  });
  const kept = new Set(children);
  for (const each of [...old.childNodes]) if (!kept.has(each)) each.remove();
  let at = old.firstChild;
  for (const each of children) {
    if (each === at) at = at.nextSibling;
    else old.insertBefore(each, at);
  }
}

// What was ticked must not come to stand for something else.
function isAlike(old, fresh) {
  return old.nodeName === fresh.nodeName && (old.type !== "checkbox" || old.value === fresh.value);
}

function report(id, problem) {
  const notice = document.getElementById("offline");
  const since = new Date().toLocaleTimeString();
  if (problem && !failing.size) notice.textContent = `Not updated since ${since}. ${problem}`;
  failing[problem ? "add" : "delete"](id);
  notice.hidden = !failing.size;
  document.body.classList.toggle("offline", failing.size > 0);
}

async function refresh(element) {
  const response = await fetch(element.dataset.source ?? location.href, {
    signal: AbortSignal.timeout(PATIENCE),
  });
  if (response.status === 403) return "The console has restarted: open the new link that it printed.";
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.getElementById(element.id);
  if (!response.ok) return `The console answered with an error (${response.status}).`;
  if (!fresh) return location.assign(response.url);
  if (!element.dataset.source) document.title = page.title;
  update(element, fresh);
}

async function follow(id) {
  for (let element; (element = document.getElementById(id))?.dataset.refresh; ) {
    await new Promise((done) => setTimeout(done, 1000 * element.dataset.refresh));
    const selection = getSelection();
    const isBeingCopied = !selection.isCollapsed && element.contains(selection.anchorNode);
    if (document.hidden || isBeingCopied) continue;
    report(id, await refresh(element).catch(() => "The console does not answer."));
  }
}

document.querySelectorAll("[data-refresh]").forEach((each) => follow(each.id));

// A box with data-select-all="NAME" ticks all of that name in its form.
document.addEventListener("change", ({ target }) => {
  for (const box of target.dataset.selectAll ? target.form.elements : []) {
    if (box.name === target.dataset.selectAll) box.checked = target.checked;
  }
});

// "/" goes to the search field.
document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input:not([type=checkbox])")) return;
  event.preventDefault();
  search.select();
});
