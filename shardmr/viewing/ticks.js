// Tells the server of each tick at once, so that ticks last from page to page.
"use strict";
const boxes = () => [...document.querySelectorAll("input[data-key]")];

async function tell(changed) {
  const ticks = Object.fromEntries(changed.map(box => [JSON.parse(box.dataset.key), box.checked]));
  try {
    const reply = await fetch("tick", { method: "POST", body: JSON.stringify(ticks), keepalive: true });
    if (!reply.ok) throw new Error(reply.statusText);
    document.getElementById("ticked").textContent = await reply.text();
  } catch {
    for (const box of changed) box.checked = !box.checked;
    alert("The server did not take that. Is shardmr browse still running?");
  }
}

document.addEventListener("change", ({ target }) => target.dataset.key && tell([target]));
document.addEventListener("click", ({ target }) => {
  if (!target.dataset.ticks) return;
  const changed = boxes().filter(box => box.checked !== (target.dataset.ticks === "all"));
  for (const box of changed) box.checked = !box.checked;
  tell(changed);
});
