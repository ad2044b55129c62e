"""Renders ratios as bars on a log scale, in colours that suit light and dark pages."""

from html import escape
from math import ceil, floor, log10

WIDTH, LEFT, RIGHT, TOP, ROW_HEIGHT = 960, 470, 880, 56, 24
TEXT_COLOUR, FASTER_COLOUR, SLOWER_COLOUR = "#76808c", "#2f9e6e", "#d9772f"


def render_chart(bars: list[tuple[str, float, str]]) -> str:
    """Return an SVG image. Each bar is a name, a ratio and the ratio's label."""
    powers = [log10(ratio) for _, ratio, _ in bars]
    low, high, bottom = min(floor(min(powers)), 0), max(ceil(max(powers)), 1), TOP + ROW_HEIGHT * len(bars)

    def get_x(power: float) -> int:
        return round(LEFT + (power - low) / (high - low) * (RIGHT - LEFT))

    shapes = [
        _render_text(WIDTH // 2, 20, "The npm tool's cost divided by buildbeat's (log scale; above 1× is better)")
    ]
    for power in range(low, high + 1):
        shapes.append(
            f'<path d="M{get_x(power)} {TOP - 6}V{bottom}" stroke="{TEXT_COLOUR}" opacity="{0.25 if power else 1}"/>'
        )
        shapes.append(_render_text(get_x(power), TOP - 12, f"{10**power:,}×"))
    for y, power, (name, _, label) in zip(range(TOP, bottom, ROW_HEIGHT), powers, bars, strict=True):
        left, right = sorted((get_x(0), get_x(power)))
        colour = FASTER_COLOUR if power >= 0 else SLOWER_COLOUR
        shapes.append(f'<rect x="{left}" y="{y + 3}" width="{right - left}" height="16" fill="{colour}"/>')
        shapes += [_render_text(LEFT - 12, y + 16, name, "end"), _render_text(right + 6, y + 16, label, "start")]
    frame = f'width="{WIDTH}" height="{bottom + 8}" viewBox="0 0 {WIDTH} {bottom + 8}"'
    font = f'font-family="system-ui, sans-serif" font-size="13" fill="{TEXT_COLOUR}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {frame} {font}>', *shapes, "</svg>\n"])


def _render_text(x: int, y: int, label: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(label)}</text>'
