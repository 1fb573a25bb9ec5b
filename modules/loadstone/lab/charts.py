"""Small SVG charts that take their text's colour from the page. The tree escapes whatever is put in them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from loadstone.units import round_step

TEAL, AMBER, VIOLET, BLUE = "#0d9488", "#d97706", "#a855f7", "#3b82f6"
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 480, 330, 52, 462, 36, 286
_LETTER, _LINE = 6.6, 13  # a label's size, about
_Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: tuple[float, ...]
    is_log: bool = False

    @classmethod
    def linear(cls, title: str, values: Iterable[float], least_step: float = 1e-9, *, zero: bool = True) -> "Axis":
        """A linear axis that covers the values, and 0 unless `zero` is off."""
        low, high = min(every := [0, *values] if zero else [*values]), max(every)
        step = round_step(max((high - low) / 5, least_step))
        first = math.floor(low / step)
        return cls(title, tuple(step * at for at in range(first, max(first + 1, math.ceil(high / step)) + 1)))

    @classmethod
    def log(cls, title: str, values: Iterable[float], least: float) -> "Axis":
        """A logarithmic axis. A value under `least` is drawn at `least`."""
        powers = [math.log10(max(value, least)) for value in values]
        first = math.floor(min(powers) + 1e-9)
        return cls(title, tuple(10.0**at for at in range(first, max(first + 1, math.ceil(max(powers))) + 1)), True)

    def share(self, value: float) -> float:
        low, at, high = map(
            math.log if self.is_log else float, (self.ticks[0], max(value, self.ticks[0]), self.ticks[-1])
        )
        return (at - low) / (high - low)


class CountAxis(Axis):
    """Logarithmic, but with a place for 0, one step before its first count."""

    @classmethod
    def covering(cls, title: str, counts: Iterable[int]) -> "CountAxis":
        powers = [math.log2(count) for count in counts if count] or [0]
        return cls(title, (0, *(2**at for at in range(math.floor(min(powers)), math.ceil(max(powers)) + 1))))

    def share(self, value: float) -> float:
        step = 1 + math.log2(value / self.ticks[1]) if value else 0
        return (step + 0.4) / (len(self.ticks) - 0.2)  # with a margin, so that no point is on the edge


class Chart:
    def __init__(self, title: str, across: Axis, up: Axis) -> None:
        self._across, self._up, self._legend_end = across, up, float(_RIGHT)
        self.root = Element("svg", {"viewBox": f"0 0 {_WIDTH} {_HEIGHT}", "role": "img", "aria-label": title})
        self.root.attrib |= {"font-size": "12", "fill": "currentColor"}
        self._add("text", up.title, x=4, y=16, font_weight=600)
        self._add("text", across.title, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 6, text_anchor="middle", opacity=0.75)
        for tick in up.ticks:
            y = self._place(0, tick)[1]
            self._add("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, stroke="currentColor", opacity=0.13)
            self._add("text", f"{tick:,.10g}", x=_LEFT - 7, y=y + 4, text_anchor="end", opacity=0.75)
        for tick in across.ticks:
            x = self._place(tick, 0)[0]
            self._add("text", f"{tick:,.10g}", x=x, y=_BOTTOM + 18, text_anchor="middle", opacity=0.75)

    def lines(self, name: str, colour: str, *series: Sequence[tuple[float, float]]) -> None:
        for points in series:
            path = " ".join("{:.1f},{:.1f}".format(*self._place(*point)) for point in points)
            self._add("polyline", points=path, fill="none", stroke=colour, stroke_width=2, stroke_linejoin="round")
        self._legend(name, colour)

    def marks(
        self, name: str, colour: str, points: Sequence[tuple[str, float, float]], line: Sequence[tuple[float, float]]
    ) -> None:
        """A series of points, each as (tooltip, x, y), with a line through them."""
        self.lines(name, colour, line)
        for label, x, y in points:
            across, up = self._place(x, y)
            SubElement(
                self._add("circle", cx=across, cy=up, r=4.5, fill=colour, opacity=0.85), "title"
            ).text = _printable(label)

    def levels(self, levels: Sequence[tuple[str, float, float]]) -> None:
        """Dashed lines to measure the points by, each as (label, x of its ring, y)."""
        heights = [self._place(0, y)[1] for _, _, y in levels]
        taken: list[_Box] = [(_LEFT, height - 2, _RIGHT, height + 2) for height in heights]
        for label, x, y in levels:
            (across, up), width = self._place(x, y), len(label) * _LETTER
            ink: dict[str, Any] = {"stroke": "currentColor", "opacity": 0.6}
            self._add("line", x1=_LEFT, x2=_RIGHT, y1=up, y2=up, stroke_dasharray="5 4", **ink)
            self._add("circle", cx=across, cy=up, r=4.5, fill="none", stroke_width=1.5, **ink)
            lefts = (across + 8, across - 8 - width)
            boxes = [(left, top, left + width, top + _LINE) for top, left in product((up - _LINE - 3, up + 3), lefts)]
            taken.append(box := min(boxes, key=lambda box: _crowding(box, taken)))
            anchor, end = ("start", box[0]) if box[0] > across else ("end", box[2])
            self._add("text", label, x=end, y=box[3] - 2, text_anchor=anchor, opacity=0.75)

    def dots(self, dots: Sequence[tuple[str, float, float, bool]]) -> None:
        """Draw points, each as (label, x, y, is highlighted). A label takes the nearest place that is free."""
        places = [self._place(x, y) for _, x, y, _ in dots]
        taken: list[_Box] = [(x - 5, y - 5, x + 5, y + 5) for x, y in places]
        for (label, _, _, chosen), (x, y) in zip(dots, places, strict=True):
            width, shifts = len(label) * _LETTER, (0, -1, 1, -2, 2, -3, 3, -4, 4, -5, 5)
            boxes = [
                (left, y + (shift - 0.5) * _LINE, left + width, y + (shift + 0.5) * _LINE)
                for shift, left in product(shifts, (x + 9, x - 9 - width))
            ]
            taken.append(box := min(boxes, key=lambda box: _crowding(box, taken)))
            middle, end = (box[1] + box[3]) / 2, box[0] if box[0] > x else box[2]
            if abs(middle - y) > 1:
                self._add("line", x1=x, y1=y, x2=end, y2=middle, stroke="currentColor", opacity=0.35)
            dot = self._add("circle", cx=x, cy=y, r=5.5 if chosen else 4, fill=AMBER if chosen else TEAL)
            SubElement(dot, "title").text = _printable(label)
            anchor = "start" if end > x else "end"
            self._add("text", label, x=end, y=middle + 4, text_anchor=anchor, font_weight=600 if chosen else 400)

    def __html__(self) -> str:
        return tostring(self.root, encoding="unicode")

    def _legend(self, name: str, colour: str) -> None:
        self._add("text", name, x=self._legend_end, y=16, text_anchor="end", fill=colour, font_weight=600)
        self._legend_end -= len(name) * _LETTER + 16

    def _place(self, x: float, y: float) -> tuple[float, float]:
        return _LEFT + (_RIGHT - _LEFT) * self._across.share(x), _BOTTOM - (_BOTTOM - _TOP) * self._up.share(y)

    def _add(self, tag: str, text: str = "", **attributes: float | str) -> Element:
        spelled = {k.replace("_", "-"): v if isinstance(v, str) else f"{round(v, 2):g}" for k, v in attributes.items()}
        element = SubElement(self.root, tag, spelled)
        element.text = _printable(text)
        return element


def as_file(charts: Sequence[Chart]) -> bytes:
    """One SVG file with the charts side by side, on white."""
    width, height = (_WIDTH + 20) * len(charts) + 20, _HEIGHT + 24
    sheet = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}", width=str(width))
    sheet.attrib |= {"color": "#27272a", "font-family": "system-ui, sans-serif"}
    SubElement(sheet, "rect", width="100%", height="100%", fill="white")
    for number, chart in enumerate(charts):
        frame = {"x": str(20 + number * (_WIDTH + 20)), "y": "12", "width": str(_WIDTH), "height": str(_HEIGHT)}
        SubElement(sheet, "svg", chart.root.attrib | frame).extend(chart.root)
    return bytes(tostring(sheet, encoding="utf-8"))


def _printable(text: str) -> str:
    """XML has no way to spell a control character."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _crowding(box: _Box, taken: Sequence[_Box]) -> int:
    left, top, right, bottom = box
    outside = left < _LEFT or right > _WIDTH or top < _TOP - _LINE or bottom > _BOTTOM + _LINE / 2
    return 3 * outside + sum(
        left < one[2] - 1 and one[0] < right - 1 and top < one[3] - 1 and one[1] < bottom - 1 for one in taken
    )
