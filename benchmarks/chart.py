"""Draw docs/images/speed.svg from the first table of docs/performance.md, so that each figure is written once."""

import re
from pathlib import Path

from shardmr.monitor.timeline import Drawing

DOCS = Path(__file__).parent.parent / "docs"
LEFT, UNIT, MOST = 330, 150, 4.5

if __name__ == "__main__":
    table = re.search(r"(^\|.*\n)+", (DOCS / "performance.md").read_text(), re.M)[0]
    head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    drawing, top = Drawing(0, texts=[(16, 20, "How many times as fast shardmr is, on 2 cores", "start", "black")]), 44
    for row in rows:
        bars = [(peer, float(cell.partition("x")[0])) for peer, cell in zip(head[2:], row[2:], strict=True) if cell]
        drawing.texts.append((16, top + 8, row[0], "start", "black"))
        for peer, ratio in bars:
            width = UNIT * min(ratio, MOST)
            drawing.boxes.append((LEFT, top, width, 16, "#4269d0" if ratio >= 1 else "#e8822a"))
            drawing.texts.append((LEFT - 8, top + 8, f"against {peer}", "end", "#59636e"))
            drawing.texts.append(
                (LEFT + max(width, UNIT) + 6, top + 8, f"{ratio:g}x" + " (cut)" * (ratio > MOST), "start", "black")
            )
            top += 20
        top += 12
    drawing.boxes.append((LEFT + UNIT, 38, 1, top - 44, "black"))
    drawing.height = top
    (DOCS / "images" / "speed.svg").write_text(drawing.svg())
