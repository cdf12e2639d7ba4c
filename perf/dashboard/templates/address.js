// The address holds the view. A control only changes the address, and `render` makes the page agree with it.

const articles = all("article");
const readAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const shownArticle = () => articles.find((article) => !article.hidden);
const sectionNamed = (name) => all("section", shownArticle()).find((section) => section.dataset.section === name);

// The address's choices that this page can meet. Only those are handed on to the next address.
let met = {};

// Another view has its own runs and ops, so it starts with no choice made. An empty choice is left out.
function addressWith(changes) {
  const view = shownArticle().dataset.view;
  const kept = (changes.view ?? view) === view ? met : {};
  const choices = Object.entries({ ...kept, view, ...changes });
  return `#${new URLSearchParams(choices.filter(([, value]) => value))}`;
}

// Gives a select, a switch or a text field the wanted value if it offers that, and otherwise its default.
function setControl(control, wanted) {
  const offered = all("option, button", control).map((choice) => choice.value);
  const fallback = control.dataset.default ?? offered[0] ?? "";
  const value = wanted !== undefined && (!offered.length || offered.includes(wanted)) ? wanted : fallback;
  if (control.value !== value) control.value = value;
  for (const button of all("button", control)) button.setAttribute("aria-pressed", button.value === value);
  return value;
}

function render() {
  const wanted = readAddress();
  const article = articles.find((each) => each.dataset.view === wanted.view) ?? articles[0];
  for (const each of articles) each.hidden = each !== article;
  document.title = `${article.dataset.view}: tkernels performance`;

  const shown = { view: article.dataset.view };
  for (const control of [...all(".masthead [data-state]"), ...all("[data-state]", article)]) {
    shown[control.dataset.state] = setControl(control, wanted[control.dataset.state]);
  }
  for (const table of all("table[data-table]", article)) {
    const name = `sort.${table.dataset.table}`;
    shown[name] = sortTable(table, wanted[name] ?? "");
  }
  shown.section = sectionNamed(wanted.section)?.dataset.section;
  const absent = Object.keys(wanted).filter((name) => wanted[name] && wanted[name] !== shown[name]);
  met = Object.fromEntries(Object.entries(wanted).filter(([name]) => !absent.includes(name)));
  const notice = document.getElementById("absent");
  notice.hidden = !absent.length;
  notice.textContent = `The link asks for ${absent.map((name) => `“${wanted[name]}”`).join(" and ")}, which this page does not hold.`;

  for (const panel of all("[data-when]", article)) panel.hidden = shown[panel.dataset.when] !== panel.dataset.is;
  all(".filters", article).forEach(filterRows);
  all(".comparison", article).forEach(showComparison);
  for (const link of all("a[data-go]", article)) link.href = addressWith(JSON.parse(link.dataset.go));
}

function scrollToSection() {
  if (!document.getElementById("absent").hidden) return scrollTo(0, 0);
  const section = sectionNamed(met.section);
  if (!section) return;
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  section.scrollIntoView();
}

function go(changes, method = "pushState") {
  const address = addressWith(changes);
  history[address === location.hash ? "replaceState" : method]({}, "", address);
  render();
}

const sectionOf = (control) => ({ section: control.closest("section")?.dataset.section });

document.addEventListener("input", ({ target }) => {
  // A word that is being typed is one step back, not one for each letter.
  const isTyping = target.matches("input") && readAddress()[target.dataset.state] && target.value;
  go({ ...sectionOf(target), [target.dataset.state]: target.value }, isTyping ? "replaceState" : "pushState");
});

document.addEventListener("click", (event) => {
  const [link, button, heading] = ["a[data-go]", ".switch button", "[data-table] thead th"].map((kind) => event.target.closest(kind));
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go(JSON.parse(link.dataset.go));
    scrollToSection();
  } else if (button) {
    go({ ...sectionOf(button), [button.parentElement.dataset.state]: button.value });
  } else if (heading) {
    const order = (heading.getAttribute("aria-sort") === "ascending" ? "-" : "") + heading.textContent;
    go({ ...sectionOf(heading), [`sort.${heading.closest("table").dataset.table}`]: order });
  }
});

function arrive() {
  // An address may also be a section's id, as in the links of a page that an earlier version wrote.
  const section = all("section").find((each) => `#${each.id}` === location.hash);
  const view = (section?.closest("article") ?? articles[0]).dataset.view;
  const choices = section ? { view, section: section.dataset.section } : { view, ...readAddress() };
  history.replaceState({}, "", `#${new URLSearchParams(choices)}`);
  render();
  scrollToSection();
}

// Going back, the browser restores the scroll position itself. An address that was typed or pasted has no state.
addEventListener("popstate", (event) => (event.state ? render() : arrive()));
if (articles.length) arrive();
