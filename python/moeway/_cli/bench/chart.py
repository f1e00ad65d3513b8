"""Draws the headline table as an SVG bar chart, with no plotting library."""

from html import escape

from moeway._cli.bench.report import Row, Table
from moeway._cli.bench.threads import HEADLINE

#: Each bar's label and colour, by the name of its column.
BARS = {
    "all_gather ms": ("JAX all_gather", "#9aa4b2"),
    "all_to_all ms": ("JAX all_to_all", "#9aa4b2"),
    "moeway ms": ("moeway", "#d9480f"),
    "copy limit ms": ("copy limit", "#d5dae1"),
}
WIDTH, LEFT, LONGEST, STEP = 880, 200, 330, 20


def draw(tables: list[Table], machine: Row) -> str:
    """A group of bars for each shape, each group to its own scale."""
    [table] = (table for table in tables if table.key == HEADLINE)
    about = f"bfloat16, {machine['cores']} cores of {machine['processor']}, JAX {machine['jax']}"
    parts = [_text(16, 28, f"{table.title}: shorter is faster", bold=True), _text(16, 48, about)]
    top = 68
    for row in table.rows:
        parts.append(_text(16, top + 13, row["shape"], bold=True))
        scale = LONGEST / max(row[column] for column in BARS)
        for column, (label, colour) in BARS.items():
            length, is_ours = row[column] * scale, column == "moeway ms"
            figure = f"{row[column]:.3g} ms" if row[column] < 1000 else f"{row[column]:.0f} ms"
            figure += f", {row['speed-up']:.1f} times as fast as the better peer" * is_ours
            parts += [
                _text(LEFT - 8, top + 13, label, bold=is_ours, anchor="end"),
                f'<rect x="{LEFT}" y="{top}" width="{length:.1f}" height="16" fill="{colour}"/>',
                _text(LEFT + round(length) + 6, top + 13, figure, bold=is_ours),
            ]
            top += STEP
        top += STEP // 2
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{top}" '
        'font-family="sans-serif" font-size="13" fill="#1f2933">\n'
        f'<rect width="{WIDTH}" height="{top}" fill="white"/>'
    )
    return "\n".join([head, *parts, "</svg>\n"])


def _text(x: int, y: int, text: str, bold: bool = False, anchor: str = "start") -> str:
    weight = "bold" if bold else "normal"
    return (
        f'<text x="{x}" y="{y}" font-weight="{weight}" text-anchor="{anchor}">{escape(text)}</text>'
    )
