"""Draws the README's chart from the benchmark's tables.

python3 scripts/chart.py <docs/performance.md >docs/speed.svg
"""

import sys
from html import escape

WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 720, 290, 360, 24
OURS, THEIRS, TEXT = "#2a78d6", "#9a9a94", "#222"

# A title, the column with the figure, and each bar's label and row.
PANELS = [
    (
        "A first command from an image: median time, ms (less is better)",
        2,
        [
            ("An image that was used before", "Create and a first `true` on an image used before, one layer"),
            (
                "A stored image that was not",
                "Create and a first `true` on an image not used before, one layer",
            ),
            ("podman running true", "`podman run --rm`, with no network (baseline)"),
        ],
    ),
    (
        "On a directory: median time, ms (less is better)",
        2,
        [
            ("Create, from the warm pool", "Warm create"),
            ("The same, and a first command", "Warm create, and a first `true`"),
            ("Checkpoint", "Checkpoint after a small write"),
            ("Fork, from the warm pool", "Fork of a checkpoint, from the warm pool"),
            ("Create with no pool, native isolator", "Cold create, native"),
            ("Create with no pool, bwrap isolator", "Cold create, bwrap"),
            ("Bare bubblewrap running true", "Bare bwrap (baseline)"),
            ("runc running true", "`runc run`"),
        ],
    ),
    (
        "Create, run and delete without pause, per second (more is better)",
        1,
        [
            ("Native isolator", "Create, `true`, delete; native"),
            ("bwrap isolator", "Create, `true`, delete; bwrap"),
            ("Bare bubblewrap running true", "Bare bwrap, running `true` (baseline)"),
            ("runc running true", "`runc run`, running `true`"),
        ],
    ),
]


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{TEXT}" {attributes}>{escape(content)}</text>'


def draw(tables: str) -> str:
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in tables.splitlines()]
    first_named = {row[0]: row for row in reversed(rows)}
    shapes, y = [], 0
    for title, column, bars in PANELS:
        y += ROW_HEIGHT + 8
        shapes.append(text(12, y, title, 'font-weight="bold"'))
        missing = [name for _, name in bars if name not in first_named]
        if missing:
            raise SystemExit(f"the tables lack the rows {missing}")
        values = [float(first_named[name][column]) for _, name in bars]
        for (label, _), value in zip(bars, values, strict=True):
            y += ROW_HEIGHT
            length, colour = BAR_WIDTH * value / max(values), THEIRS if "running" in label else OURS
            shapes += [
                text(LABEL_WIDTH - 8, y, label, 'text-anchor="end"'),
                f'<rect x="{LABEL_WIDTH}" y="{y - 13}" width="{length:.1f}" height="16" fill="{colour}"/>',
                text(LABEL_WIDTH + length + 6, y, f"{value:.3g}"),
            ]
    size = f'width="{WIDTH}" height="{y + ROW_HEIGHT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>"])


if __name__ == "__main__":
    print(draw(sys.stdin.read()))
