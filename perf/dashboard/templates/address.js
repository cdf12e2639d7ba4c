// Keeps the page in step with its address, so that a link, a reload and the Back button all restore what was shown.
//
// The address holds the reader's *choices* after its "#", such as `view=...&section=rows&op=cat`. A control only
// changes the address, and `render` then makes the page agree with it. The templates take part through attributes:
//
//   data-state="NAME"                  A control whose value is the choice NAME.
//   data-default="VALUE"               That control's value when the address has none.
//   data-when="NAME" data-is="VALUE"   A panel that is shown only while the choice NAME has this value.
//   data-go="JSON"                     A link that makes these choices.
//   data-anchor="NAME"                 A place in a section, to which the choice `at=NAME` leads.
//   data-table="NAME"                  A table that is sorted by the choice `sort.NAME`.

// There is one article for each view.
const articles = all("article");

// The choices in the address that this page can satisfy. Only these are carried over to the next address.
let validChoices = {};

const readAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const shownArticle = () => articles.find((article) => !article.hidden);
const sectionNamed = (name) => all("section", shownArticle()).find((section) => section.dataset.section === name);
const anchorNamed = (name) => all("[data-anchor]", shownArticle()).find((anchor) => anchor.dataset.anchor === name);

// Returns the current address with some choices changed. A choice that is set to an empty value is removed.
function addressWith(changes) {
  const view = shownArticle().dataset.view;
  // Another view has its own runs and ops, so no choice is carried over to it.
  const staysInView = (changes.view ?? view) === view;
  const kept = staysInView ? validChoices : {};
  const choices = Object.entries({ ...kept, view, at: "", ...changes });
  return `#${new URLSearchParams(choices.filter(([, value]) => value))}`;
}

// From the address to the page

function render() {
  const wanted = readAddress();
  const article = articles.find((each) => each.dataset.view === wanted.view) ?? articles[0];
  for (const each of articles) each.hidden = each !== article;
  document.title = `${article.dataset.view}: tkernels performance`;

  const applied = applyChoices(article, wanted);
  const unmet = Object.keys(wanted).filter((name) => wanted[name] && wanted[name] !== applied[name]);
  validChoices = Object.fromEntries(Object.entries(wanted).filter(([name]) => !unmet.includes(name)));
  warnOfAbsent(unmet.map((name) => wanted[name]));

  for (const panel of all("[data-when]", article)) {
    panel.hidden = applied[panel.dataset.when] !== panel.dataset.is;
  }
  all(".filters", article).forEach(filterRows);
  all(".comparison", article).forEach(showComparison);
  unpackShown(article);

  // Each link gets its full address, so that it can be copied or opened in a new tab.
  for (const link of all("a[data-go]", article)) {
    link.href = addressWith(JSON.parse(link.dataset.go));
  }
}

// Sets the controls and sorts the tables of a view. Returns the choices that are now in effect.
function applyChoices(article, wanted) {
  const applied = { view: article.dataset.view };
  const controls = [...all(".masthead [data-state]"), ...all("[data-state]", article)];
  for (const control of controls) {
    const name = control.dataset.state;
    applied[name] = setControl(control, wanted[name]);
  }
  for (const table of all("table[data-table]", article)) {
    const name = `sort.${table.dataset.table}`;
    applied[name] = sortTable(table, wanted[name] ?? "");
  }
  applied.section = sectionNamed(wanted.section)?.dataset.section;
  applied.at = anchorNamed(wanted.at)?.dataset.anchor;
  return applied;
}

// Sets a select, a row of buttons or a text field to the wanted value, or to its default if it has no such value.
// Returns the value that was set.
function setControl(control, wanted) {
  const offered = all("option, button", control).map((choice) => choice.value);
  const takesAnyValue = offered.length === 0;
  const isValid = wanted !== undefined && (takesAnyValue || offered.includes(wanted));
  const value = isValid ? wanted : (control.dataset.default ?? offered[0] ?? "");

  if (control.value !== value) control.value = value;
  for (const button of all("button", control)) {
    button.setAttribute("aria-pressed", button.value === value);
  }
  return value;
}

// Tells the reader which values in the address the page does not have. With none, it hides the notice.
function warnOfAbsent(values) {
  const quoted = values.map((value) => `“${value}”`).join(" and ");
  const notice = document.getElementById("absent");
  notice.hidden = values.length === 0;
  notice.textContent = `The link asks for ${quoted}, which this page does not hold.`;
}

function scrollToSection() {
  // The notice is at the top of the page, and the reader must see it first.
  if (!document.getElementById("absent").hidden) {
    scrollTo(0, 0);
    return;
  }

  const section = anchorNamed(validChoices.at) ?? sectionNamed(validChoices.section);
  if (!section) return;
  // Moving the focus lets the Tab key continue from this section.
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  section.scrollIntoView();
}

// From the controls to the address

// Changes some choices. This adds a step to the browser's history, unless `replacesStep` is set or nothing changes.
function navigate(changes, { replacesStep = false } = {}) {
  const address = addressWith(changes);
  if (replacesStep || address === location.hash) {
    history.replaceState({}, "", address);
  } else {
    history.pushState({}, "", address);
  }
  render();
}

// Makes one choice. The address also names the control's section, so that a copied link opens there.
function choose(control, name, value, options) {
  const section = control.closest("section")?.dataset.section;
  const at = control.closest("[data-anchor]")?.dataset.anchor;
  navigate({ section, at, [name]: value }, options);
}

document.addEventListener("input", ({ target }) => {
  const name = target.dataset.state;
  // Typing a word adds one step to the browser's history, and not one for each letter.
  const continuesTyping = Boolean(target.matches("input") && readAddress()[name] && target.value);
  choose(target, name, target.value, { replacesStep: continuesTyping });
});

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-go]");
  const button = event.target.closest(".switch button");
  const heading = event.target.closest("[data-table] thead th");
  const opensElsewhere = event.ctrlKey || event.metaKey || event.shiftKey;

  if (link && !opensElsewhere) {
    event.preventDefault();
    navigate(JSON.parse(link.dataset.go));
    scrollToSection();
  } else if (button) {
    choose(button, button.parentElement.dataset.state, button.value);
  } else if (heading) {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? "-" : "";
    choose(heading, `sort.${heading.closest("table").dataset.table}`, sign + heading.textContent);
  }
});

// Opening an address

// Handles an address that comes from outside the page. It may hold choices, or just the id of a section.
function openAddress() {
  const section = all("section").find((each) => `#${each.id}` === location.hash);
  let choices;
  if (section) {
    choices = { view: section.closest("article").dataset.view, section: section.dataset.section };
  } else {
    choices = { view: articles[0].dataset.view, ...readAddress() };
  }
  history.replaceState({}, "", `#${new URLSearchParams(choices)}`);
  render();
  scrollToSection();
}

addEventListener("popstate", (event) => {
  if (event.state) {
    // The reader went back or forward, and the browser restores the scroll position itself.
    render();
  } else {
    // An address that was typed or pasted has no state.
    openAddress();
  }
});

if (articles.length) openAddress();
