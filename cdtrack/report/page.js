// Draws each figure when the reader nears it, and keeps the page at the view that its address names.
const exhibits = new WeakMap();
const figures = () => [...document.querySelectorAll(".figure")];

async function reveal(root) {
  const data = JSON.parse(root.querySelector("script").textContent);
  if (!exhibits.has(root)) exhibits.set(root, new (data.views ? Figure : { passages: Excerpts, prompts: Prompts }[data.layout])(root));
  await exhibits.get(root).load(data);
}

const nearing = new IntersectionObserver(
  (entries) => entries.forEach(({ isIntersecting, target }) => isIntersecting && !exhibits.has(target) && reveal(target)),
  { rootMargin: "600px" },
);

// The rest follow one at a time, so that links land where they should and printing finds every chart.
async function revealNext() {
  const next = figures().find((root) => !exhibits.has(root) && root.checkVisibility());
  if (!next) return;
  await reveal(next);
  setTimeout(revealNext, 60);
}

const menus = [...document.querySelectorAll(".menus select")];

function follow() {
  for (const menu of menus) {
    const options = [...menu.options];
    const usual = options.find((option) => option.defaultSelected) ?? options[0];
    menu.value = choices.among(menu.id, options.map((option) => option.value)) ?? usual.value;
  }
  for (const panel of document.querySelectorAll("[data-penalty], [data-condition]")) {
    panel.hidden = !panel.closest(".live") && menus.some(({ id, value }) => id in panel.dataset && panel.dataset[id] !== value);
  }
  const chosen = ["task", "model"].map((name) => menuOf(name)?.value);
  const isChosen = (place) => place.every((value, i) => value === null || chosen[i] === undefined || value === chosen[i]);
  for (const part of document.querySelectorAll("[data-at]")) part.hidden = !JSON.parse(part.dataset.at).some(isChosen);
  for (const link of links.address ? document.querySelectorAll("a[data-opens]:not([href])") : []) {
    const { opens, cell, component } = link.dataset;
    link.href = links.address(opens, { cell, component });
  }
  for (const root of figures()) {
    exhibits.get(root)?.update();
    nearing.observe(root);
  }
  revealNext();
}

function unfold() {
  const fold = document.getElementById(location.hash.slice(1))?.querySelector(":scope > .folded");
  if (fold) fold.open = true;
}

async function copy(button) {
  const code = button.parentElement.querySelector("code");
  getSelection().selectAllChildren(code);
  // Only a secure page has a clipboard. The text stays selected either way.
  const done = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
  button.textContent = done ? "Copied" : "Press Ctrl-C";
}

let resizing;
for (const menu of menus) menu.onchange = () => choices.go(choices.with({ [menu.id]: menu.value }));
addEventListener("popstate", follow);
addEventListener("hashchange", unfold);
addEventListener("resize", () => {
  clearTimeout(resizing);
  resizing = setTimeout(follow, 200);
});
addEventListener("toggle", ({ target }) => target.matches(".folded") && follow(), true);
addEventListener("click", ({ target }) => target.matches(".copy") && copy(target));
unfold();
follow();
