#!/usr/bin/env python3
"""Prints a table of every layer case, and draws the chart of docs/performance.md.

Usage: report.py OURS.json PEERS.json CHART.svg
"""
import json
import sys
from pathlib import Path
from typing import NamedTuple

from compare import best_peer

TOKEN_COLOURS = {
    1: "#0072b2", 4: "#56b4e9", 16: "#009e73", 48: "#999933",
    128: "#e69f00", 256: "#d55e00", 1024: "#882255", 4096: "#cc79a7",
}
LEFT, TOP, ROW_HEIGHT, UNIT_WIDTH = 270, 50, 24, 320
LOWEST, HIGHEST = 0.6, 2.5


class Result(NamedTuple):
    us: float
    peer_us: float

    @property
    def speedup(self) -> float:
        return self.peer_us / self.us

    def cell(self) -> str:
        text = f"{self.us:.1f} / {self.peer_us:.1f} ({self.speedup:.2f})"
        return f"**{text}**" if self.speedup < 1 else text


Layers = dict[str, dict[int, Result]]


def read(ours_path: Path, peers_path: Path) -> Layers:
    ours, peers = (json.loads(path.read_text())["cases"] for path in (ours_path, peers_path))
    layers: Layers = {}
    for case, row in peers.items():
        layer, tokens = case.rsplit("/", 1)
        best, _ = best_peer(row["us"])
        layers.setdefault(layer, {})[int(tokens)] = Result(ours[case]["us"], best)
    return layers


def table(layers: Layers, counts: tuple[int, ...]) -> str:
    """The layers that ran at these token counts."""
    rows = [["Layer", *(f"{tokens} token{'s' * (tokens > 1)}" for tokens in counts)]]
    rows.append(["---"] * len(rows[0]))
    for layer, results in layers.items():
        if tuple(results) == counts:
            rows.append([f"`{layer}`", *(result.cell() for result in results.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(layers: Layers) -> str:
    def x_of(speedup: float) -> int:
        return round(LEFT + (speedup - LOWEST) * UNIT_WIDTH)

    bottom = TOP + ROW_HEIGHT * len(layers)
    width, height = x_of(HIGHEST) + 20, bottom + 50
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for tenths in range(6, 26, 2):
        x, colour = x_of(tenths / 10), "black" if tenths == 10 else "#ddd"
        parts.append(f'<path d="M{x} {TOP - 10}V{bottom}" stroke="{colour}"/>')
        parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{tenths / 10:.1f}</text>')
    parts.append(f'<text x="{x_of(1.55)}" y="{bottom + 38}" text-anchor="middle">Speed-up over the best peer</text>')
    for index, tokens in enumerate(sorted({tokens for results in layers.values() for tokens in results})):
        x, colour = 40 + 105 * index, TOKEN_COLOURS[tokens]
        parts.append(f'<circle cx="{x}" cy="20" r="5" fill="{colour}"/>')
        parts.append(f'<text x="{x + 10}" y="24">{tokens} token{"s" * (tokens > 1)}</text>')
    for index, (layer, results) in enumerate(layers.items()):
        y = TOP + ROW_HEIGHT * index
        parts.append(f'<text x="{LEFT - 15}" y="{y + 4}" text-anchor="end">{layer}</text>')
        parts.append(f'<path d="M{LEFT} {y}H{x_of(HIGHEST)}" stroke="#eee"/>')
        for tokens in results:
            colour = TOKEN_COLOURS[tokens]
            parts.append(f'<circle cx="{x_of(results[tokens].speedup)}" cy="{y}" r="5" fill="{colour}" opacity=".85"/>')
    head = (f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            'font-family="sans-serif" font-size="13">')
    return "\n".join([head, *parts, "</svg>\n"])


if __name__ == "__main__":
    ours_file, peers_file, chart_file = map(Path, sys.argv[1:])
    all_layers = read(ours_file, peers_file)
    chart_file.write_text(chart(all_layers))
    for token_counts in dict.fromkeys(tuple(results) for results in all_layers.values()):
        print(table(all_layers, token_counts), end="\n\n")
