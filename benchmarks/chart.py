"""Draw docs/images/speed.svg from the first table of docs/performance.md, so that each figure is written once."""

import re
from pathlib import Path

from shardmr.monitor.timeline import Drawing

DOCS = Path(__file__).parent.parent / "docs"
LEFT, UNIT, MOST = 12, 140, 6

if __name__ == "__main__":
    table = re.search(r"(^\|.*\n)+", (DOCS / "performance.md").read_text(), re.M)[0]
    head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    drawing, top = (
        Drawing(texts=[(LEFT, 18, "How many times as fast shardmr is. The line marks 1x", "start", False)]),
        52,
    )
    for row in rows:
        for peer, cell in zip(head[2:], row[2:], strict=True):
            if cell:
                ratio = float(cell.partition("x")[0])
                label = f"{row[0]}, against {peer}: {ratio:g}x" + " (bar cut)" * (ratio > MOST)
                drawing.texts.append((LEFT, top - 9, label, "start", False))
                drawing.boxes.append(
                    (LEFT, top, UNIT * min(ratio, MOST), 10, "#4269d0" if ratio >= 1 else "#e8822a", 1)
                )
                drawing.boxes.append((LEFT + UNIT, top - 1, 2, 12, "#808a96", 1))
                top += 32
        top += 8
    drawing.height = top - 16
    (DOCS / "images/speed.svg").write_text(drawing.svg())
