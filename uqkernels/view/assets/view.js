// Shows the claim under the pointer, or else the one that has the focus. One copy serves every view in the document.
(() => {
  if (window.uqkernelsView) return;
  window.uqkernelsView = true;

  const light = (view, claim) => {
    for (const part of view.querySelectorAll("[data-claim]")) {
      part.classList.toggle("uq-on", part.dataset.claim === claim?.dataset.claim);
    }
  };

  for (const type of ["pointerover", "pointerout", "focusin", "focusout"]) {
    document.addEventListener(type, (event) => {
      const claim = event.composedPath()[0].closest?.(".uq-claim");
      const view = claim?.closest(".uq-view");
      if (view) light(view, type.endsWith("out") ? view.querySelector(".uq-claim:focus") : claim);
    }, true);
  }
})();
