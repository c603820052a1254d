// The grid, its filters and the flags. Only the cards in or near the viewport exist.

const MIN_CARD_WIDTH = 168, CAPTION_HEIGHT = 46, GAP = 12;
/** A card that scrolls past within this time loads no shard. */
const LOAD_DELAY_MS = 30;
const STORAGE_KEY = `jboxseg-review-${index.digest}`;

const getElement = id => document.getElementById(id);
const formatCount = count => count.toLocaleString("en");
const viewport = getElement("viewport"), grid = getElement("grid"), detail = getElement("detail");
/** In ascending order of score. The user's own masks have no score, and come last. */
const objects = index.objects.map(([imageIndex, instanceIndex, classIndex, score, cropIndex], rank) => (
  { rank, imageName: index.images[imageIndex], instanceIndex, classIndex, score, cropIndex }
));
const drawOptions = { showsOutlines: true, maximizesContrast: false };
/** The card elements by position in `matches`. */
const cards = new Map();
let matches = [], selectedPosition = 0, flaggedRanks = new Set(), columnCount = 1, cardWidth = 0, rowHeight = 0;

function showMessage(text) {
  Object.assign(getElement("message"), { textContent: text, hidden: false });
}

function accessStorage(action) {
  try {
    action(localStorage);
  } catch {
    showMessage("This browser does not store the flags. Download them before you close or reload the page.");
  }
}

function loadFlags() {
  accessStorage(storage => flaggedRanks = new Set(JSON.parse(storage.getItem(STORAGE_KEY))));
}

function toggleFlag() {
  const object = matches[selectedPosition];
  if (!object) return;
  if (!flaggedRanks.delete(object.rank)) flaggedRanks.add(object.rank);
  accessStorage(storage => storage.setItem(STORAGE_KEY, JSON.stringify([...flaggedRanks])));
  updateCards();
}

function downloadFlags() {
  const flagged = objects.filter(object => flaggedRanks.has(object.rank)).map(object => (
    { image: object.imageName, index: object.instanceIndex, class: index.classes[object.classIndex][0], score: object.score }
  ));
  const text = JSON.stringify({ format: index.format, digest: index.digest, flagged }, null, 1);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: "flagged.json" }).click();
  viewport.focus();
}

function createCard(object, width) {
  const card = getElement("card").content.firstElementChild.cloneNode(true);
  const [className, color] = index.classes[object.classIndex], score = card.querySelector(".score");
  Object.assign(card, { object, width, title: `${className}\n${object.imageName}` });
  card.style.width = `${width}px`;
  card.style.setProperty("--class-color", color);
  card.querySelector(".class-name").textContent = className;
  card.querySelector(".image-name").textContent = object.imageName;
  score.textContent = object.score?.toFixed(2) ?? "Own mask";
  if (object.score !== null) score.style.color = `hsl(${Math.max(0, 260 * (object.score - 0.5))} 85% 68%)`;
  setTimeout(async () => {
    if (!card.isConnected) return;
    try {
      card.crop = await loadCrop(object.cropIndex);
      drawCard(card);
    } catch (error) {
      showMessage(error.message);
    }
  }, LOAD_DELAY_MS);
  return card;
}

function drawCard(card) {
  if (!card.crop) return;
  drawCrop(card.querySelector("canvas"), card.width, card.crop, drawOptions);
  card.classList.add("drawn");
}

/** Creates the cards that are in or within one row of the viewport, removes the others, and marks their state. */
function updateCards() {
  const start = Math.max(0, Math.floor(viewport.scrollTop / rowHeight) - 1) * columnCount;
  const stopRow = Math.ceil((viewport.scrollTop + viewport.clientHeight) / rowHeight) + 1;
  const stop = Math.min(matches.length, stopRow * columnCount);
  for (const [position, card] of cards) {
    if (position >= start && position < stop) continue;
    card.remove();
    cards.delete(position);
  }
  for (let position = start; position < stop; position++) {
    if (cards.has(position)) continue;
    const card = createCard(matches[position], cardWidth);
    card.style.left = `${GAP / 2 + position % columnCount * (cardWidth + GAP)}px`;
    card.style.top = `${GAP + Math.floor(position / columnCount) * rowHeight}px`;
    card.onclick = () => {
      selectedPosition = position;
      toggleFlag();
    };
    cards.set(position, grid.appendChild(card));
  }
  for (const card of document.querySelectorAll("figure")) {
    card.classList.toggle("selected", card.object === matches[selectedPosition]);
    card.classList.toggle("flagged", flaggedRanks.has(card.object.rank));
  }
  getElement("flag-count").textContent = formatCount(flaggedRanks.size);
  getElement("download").disabled = !flaggedRanks.size;
}

/** Fits the columns to the window, and keeps the first visible object at the top. */
function rebuildGrid() {
  const firstPosition = rowHeight && Math.round(viewport.scrollTop / rowHeight) * columnCount;
  columnCount = Math.max(1, Math.floor(grid.clientWidth / (MIN_CARD_WIDTH + GAP)));
  cardWidth = Math.floor(grid.clientWidth / columnCount) - GAP;
  rowHeight = cardWidth + CAPTION_HEIGHT + GAP;
  grid.style.height = `${Math.ceil(matches.length / columnCount) * rowHeight + GAP}px`;
  viewport.scrollTop = Math.floor(firstPosition / columnCount) * rowHeight;
  grid.replaceChildren();
  cards.clear();
  updateCards();
}

function applyFilters() {
  const [classValue, minScore, maxScore, name] = ["class-filter", "min-score", "max-score", "name-filter"].map(
    id => getElement(id).value.toLowerCase()
  );
  const requiresFlag = getElement("flagged-filter").checked;
  matches = objects.filter(object => (
    (!classValue || object.classIndex === Number(classValue))
    && (!minScore || (object.score !== null && object.score >= Number(minScore)))
    && (!maxScore || (object.score !== null && object.score <= Number(maxScore)))
    && (!name || object.imageName.toLowerCase().includes(name))
    && (!requiresFlag || flaggedRanks.has(object.rank))
  ));
  const prefix = matches.length < objects.length ? `${formatCount(matches.length)} of ` : "";
  getElement("summary").value = `${prefix}${formatCount(objects.length)} objects, lowest score first`;
  getElement("empty").hidden = matches.length > 0;
  selectedPosition = viewport.scrollTop = 0;
  rebuildGrid();
}

function selectPosition(position) {
  selectedPosition = Math.max(0, Math.min(position, matches.length - 1));
  const top = Math.floor(selectedPosition / columnCount) * rowHeight;
  viewport.scrollTop = Math.min(top, Math.max(viewport.scrollTop, top + rowHeight + GAP - viewport.clientHeight));
  if (detail.open) showDetail();
  updateCards();
}

/** Moves the selection to the nearest visible row, so that no object is flagged out of view. */
function keepSelectionInViewport() {
  const row = Math.floor(selectedPosition / columnCount), firstRow = Math.round(viewport.scrollTop / rowHeight);
  const lastRow = Math.max(firstRow, Math.round((viewport.scrollTop + viewport.clientHeight) / rowHeight) - 1);
  const offset = (Math.max(firstRow, Math.min(row, lastRow)) - row) * columnCount;
  if (!detail.open) selectedPosition = Math.max(0, Math.min(selectedPosition + offset, matches.length - 1));
  updateCards();
}

function showDetail() {
  if (!matches.length) return;
  const width = Math.floor(0.9 * Math.min(innerWidth, innerHeight - CAPTION_HEIGHT));
  detail.replaceChildren(Object.assign(createCard(matches[selectedPosition], width), { onclick: toggleFlag }));
  if (!detail.open) detail.showModal();
  updateCards();
}

function toggleDrawOption(name) {
  drawOptions[name] = !drawOptions[name];
  document.querySelectorAll("figure").forEach(drawCard);
}

const moveSelection = offset => selectPosition(selectedPosition + offset);
const getPageSize = () => columnCount * Math.max(1, Math.floor(viewport.clientHeight / rowHeight));
const keyActions = new Map(Object.entries({
  arrowleft: () => moveSelection(-1),
  arrowright: () => moveSelection(1),
  arrowup: () => moveSelection(-columnCount),
  arrowdown: () => moveSelection(columnCount),
  pageup: () => moveSelection(-getPageSize()),
  pagedown: () => moveSelection(getPageSize()),
  home: () => selectPosition(0),
  end: () => selectPosition(Infinity),
  enter: () => detail.open ? detail.close() : showDetail(),
  f: toggleFlag,
  o: () => toggleDrawOption("showsOutlines"),
  c: () => toggleDrawOption("maximizesContrast"),
}));

addEventListener("keydown", event => {
  const action = keyActions.get(event.key.toLowerCase());
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input") && event.key === "Enter") viewport.focus();
  if (event.target.matches("input, select, button")) return;
  event.preventDefault();
  action();
});
addEventListener("storage", () => {  // Another tab changed the flags.
  loadFlags();
  updateCards();
});
addEventListener("resize", rebuildGrid);
viewport.addEventListener("scroll", keepSelectionInViewport);
detail.addEventListener("click", event => event.target === detail && detail.close());
document.querySelector("header").addEventListener("input", applyFilters);
for (const id of ["class-filter", "flagged-filter"]) getElement(id).addEventListener("change", () => viewport.focus());
getElement("download").addEventListener("click", downloadFlags);

const classCounts = index.classes.map(() => 0);
for (const object of objects) classCounts[object.classIndex]++;
index.classes.forEach(([name], classIndex) => {
  getElement("class-filter").add(new Option(`${name} (${formatCount(classCounts[classIndex])})`, classIndex));
});
loadFlags();
applyFilters();
viewport.focus();
