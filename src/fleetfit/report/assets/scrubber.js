// Moves one cursor over linked charts, and shows each readout's text at that position.
const PLAY_MS = 20000;

function setUpScrubber(root) {
  const dataIn = (element) => JSON.parse(element.querySelector(":scope > script").textContent);
  const { times, places, jumps } = dataIn(root);
  const slider = root.querySelector("input");
  const playButton = root.querySelector(".play");
  const readouts = [...root.querySelectorAll(".readout")].map((row) => [row.querySelector("dd"), dataIn(row)]);
  const last = times.length - 1;
  let frame = null;

  function show(position) {
    slider.value = position;
    slider.setAttribute("aria-valuetext", times[position]);
    root.querySelector(".time").textContent = times[position];
    for (const cursor of root.querySelectorAll(".cursor")) cursor.style.setProperty("--at", places[position]);
    for (const [element, texts] of readouts) element.textContent = texts[Math.min(position, texts.length - 1)];
  }

  function pause() {
    cancelAnimationFrame(frame);
    frame = null;
    playButton.textContent = "Play";
  }

  function moveTo(position) {
    pause();
    show(position);
  }

  function playOrPause() {
    if (frame !== null) return pause();
    const from = slider.valueAsNumber === last ? 0 : slider.valueAsNumber;
    const began = performance.now();
    const advance = () => {
      const position = Math.min(last, from + Math.floor(((performance.now() - began) / PLAY_MS) * times.length));
      show(position);
      if (position === last) pause();
      else frame = requestAnimationFrame(advance);
    };
    playButton.textContent = "Pause";
    advance();
  }

  const next = () => jumps.length && moveTo(jumps.find((at) => at > slider.valueAsNumber) ?? jumps[0]);
  const previous = () => jumps.length && moveTo(jumps.findLast((at) => at < slider.valueAsNumber) ?? jumps.at(-1));

  function follow(event) {
    if (event.buttons !== 1) return;
    const box = event.currentTarget.getBoundingClientRect();
    const [left, right] = ["--left", "--right"].map((side) => parseFloat(root.style.getPropertyValue(side)));
    const place = (event.clientX - box.left - left) / (box.width - left - right);
    const distances = places.map((other) => Math.abs(other - place));
    moveTo(distances.indexOf(Math.min(...distances)));
  }

  slider.addEventListener("input", () => moveTo(slider.valueAsNumber));
  playButton.addEventListener("click", playOrPause);
  root.querySelector(".next")?.addEventListener("click", next);
  root.querySelector(".previous")?.addEventListener("click", previous);
  for (const plot of root.querySelectorAll(".plot")) {
    plot.addEventListener("pointerdown", follow);
    plot.addEventListener("pointermove", follow);
    plot.addEventListener("click", () => slider.focus({ preventScroll: true }));
  }
  root.addEventListener("keydown", (event) => {
    const action = { n: next, p: previous, " ": event.target === slider && playOrPause }[event.key.toLowerCase()];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });
  show(slider.valueAsNumber);
}

document.querySelectorAll(".scrubber").forEach(setUpScrubber);
