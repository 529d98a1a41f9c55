// Brings the current page into view in the side bar. scrollIntoView would move the article too.
const bar = document.querySelector(".sidebar-scroll");
const current = bar.querySelector(".current-page > a");
if (current) {
  const [outer, inner] = [bar, current].map((one) => one.getBoundingClientRect());
  const top = inner.top - outer.top - (outer.height - inner.height) / 2;
  if (inner.bottom > outer.bottom) bar.scrollBy({ top, behavior: "instant" });
}
