// Shows the claim under the pointer, or else the one that has the focus. One copy serves every view in the document.
(() => {
  if (window.uqkernelsView) return;
  window.uqkernelsView = true;
  const GAP = 8;
  const box = (element) => element.getBoundingClientRect();
  const middle = (low, high) => (low + high) / 2;

  // Brings the lit place into the window. Scrolling the page would take the claim away from the pointer.
  function showPlace(photos) {
    photos.style.translate = photos.style.clipPath = "";
    const place = photos.querySelector(".uq-on rect");
    if (!place) return;
    const [lit, frame] = [box(place), box(photos)];
    if (lit.top < frame.top || lit.bottom > frame.bottom) {
      photos.scrollTop += middle(lit.top, lit.bottom) - middle(frame.top, frame.bottom);
    }
    if (lit.left < frame.left || lit.right > frame.right) {
      photos.scrollLeft += middle(lit.left, lit.right) - middle(frame.left, frame.right);
    }
    const { top, bottom } = box(place);
    const shift = top < 0 ? -top : Math.min(innerHeight - bottom, 0);
    photos.style.translate = `0 ${shift}px`;
    // Photos that move up would cover what stands above the view, such as the question.
    const above = Math.min(box(photos.closest(".uq-view")).top, top + shift) - (frame.top + shift);
    if (above > 0) photos.style.clipPath = `inset(${above}px 0 0)`;
  }

  // A card that is out of sight floats below its claim, or else above it, and never over the claim or the photo.
  function showCard(cards, claim, photos) {
    for (const card of cards.querySelectorAll(".uq-floating")) {
      card.classList.remove("uq-floating");
      card.style.cssText = "";
    }
    cards.style.minHeight = "";
    const [card, home] = [cards.querySelector(".uq-on"), box(cards)];
    if (!card || home.bottom <= innerHeight) return;
    const word = box(claim);
    if (word.top > innerHeight) return;
    const ceiling = photos && box(photos).right > home.left ? Math.max(box(photos).bottom, 0) : 0;
    const [above, below] = [word.top - ceiling - 2 * GAP, innerHeight - word.bottom - 2 * GAP];
    cards.style.minHeight = `${home.height}px`;
    card.classList.add("uq-floating");
    Object.assign(card.style, { left: `${home.left}px`, width: `${home.width}px` });
    const fitsBelow = below >= Math.min(box(card).height, above);
    card.style.maxHeight = `${Math.max(fitsBelow ? below : above, 0)}px`;
    card.style.bottom = `${fitsBelow ? GAP : innerHeight - word.top + GAP}px`;
  }

  function arrange(view) {
    const [photos, cards] = [view.querySelector(".uq-photos"), view.querySelector(".uq-cards")];
    if (photos) showPlace(photos);
    if (cards) showCard(cards, view.querySelector(".uq-claim.uq-on"), photos);
  }

  function light(view, claim) {
    for (const part of view.querySelectorAll("[data-claim]")) {
      part.classList.toggle("uq-on", part.dataset.claim === claim?.dataset.claim);
    }
    if (view.closest(".uq-page")) arrange(view); // a notebook lays its outputs out itself
  }

  for (const type of ["pointerover", "pointerout", "focusin", "focusout"]) {
    document.addEventListener(type, (event) => {
      const claim = event.composedPath()[0].closest?.(".uq-claim");
      const view = claim?.closest(".uq-view");
      if (view) light(view, type.endsWith("out") ? view.querySelector(".uq-claim:focus") : claim);
    }, true);
  }
  for (const type of ["scroll", "resize"]) {
    window.addEventListener(type, () => document.querySelectorAll(".uq-page .uq-view").forEach(arrange));
  }
})();
