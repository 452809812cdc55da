"""Draws the README's chart from the tables of the performance page.

python3 scripts/chart.py <docs/performance.md >docs/speed.svg
"""

import sys
from html import escape

WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 720, 290, 360, 24
OURS, THEIRS, TEXT = "#2a78d6", "#9a9a94", "#222"

# A title, and each bar's label, row and column.
PANELS = [
    (
        "Create, run and delete without pause, per second on two cores (more is better)",
        [
            ("execd, native isolator", "A session on a directory, `native`", 1),
            ("execd, bwrap isolator", "A session on a directory, `bwrap`", 1),
            ("execd, an image with its own network", "A session on an image, with its private network", 1),
            ("Bare bubblewrap, with no shell", "Bare bwrap", 1),
            ("Sandlock", "Sandlock", 1),
            ("runc", "runc", 1),
            ("podman", "podman", 1),
        ],
    ),
    (
        "A first command from an image: median time, ms (less is better)",
        [
            ("execd, an image used before", "Create and `true`, on an image used before", 1),
            ("execd, another stored image", "Create and `true`, on a stored image not used before", 1),
            ("podman", "Create and `true`, on an image used before", 4),
        ],
    ),
    (
        "On a directory: median time, ms (less is better)",
        [
            ("execd, warm create and a first command", "Warm create, and a first `true`", 1),
            ("execd, fork", "Fork of a checkpoint", 1),
            ("execd, checkpoint", "Checkpoint after a small write", 1),
            ("execd, create with no pool, native", "Cold create, `native`", 1),
            ("execd, create with no pool, bwrap", "Cold create, `bwrap`", 1),
            ("Bare bubblewrap, with no shell", "Bare bwrap, once", 1),
            ("Sandlock", "Sandlock, once", 1),
            ("runc", "runc, once", 1),
        ],
    ),
]


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{TEXT}" {attributes}>{escape(content)}</text>'


def draw(tables: str) -> str:
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in tables.splitlines()]
    first_named = {row[0]: row for row in reversed(rows)}
    shapes, y = [], 0
    for title, bars in PANELS:
        y += ROW_HEIGHT + 8
        shapes.append(text(12, y, title, 'font-weight="bold"'))
        missing = [name for _, name, _ in bars if name not in first_named]
        if missing:
            raise SystemExit(f"the tables lack the rows {missing}")
        values = [float(first_named[name][column]) for _, name, column in bars]
        for (label, _, _), value in zip(bars, values, strict=True):
            y += ROW_HEIGHT
            length, colour = BAR_WIDTH * value / max(values), OURS if label.startswith("execd") else THEIRS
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
