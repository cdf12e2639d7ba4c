// Unpacks the parts of the page that are stored compressed, each when it first comes into view.
//
// A library's tuning has thousands of charts. As elements they would make the page large, and slow to open.

async function unpack(holder) {
  const bytes = Uint8Array.from(atob(holder.dataset.packed), (character) => character.charCodeAt(0));
  delete holder.dataset.packed;
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  // The templates made this HTML, and escaped the users' text in it.
  holder.innerHTML = await new Response(stream).text();
  watchCharts(holder);
}

function unpackShown(root) {
  all("[data-packed]", root)
    .filter((holder) => !holder.closest("[hidden], details:not([open])"))
    .forEach(unpack);
}

// This event does not bubble, so it is caught on its way down.
document.addEventListener("toggle", ({ target }) => unpackShown(target), true);
