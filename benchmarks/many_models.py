"""The Models tab in Chromium, with 500 models against 10.

They are GGUFs of real models' shapes, with holes for weights, in five quantizations each. Each clock stops after the
frame that shows the result. The two sizes take turns, a round at a time. The first look at the folder reads every
header, so its time is printed apart, for one model with a vocabulary of real size.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import gguf
from playwright.sync_api import Browser

from benchmarks.many_chats import timed
from benchmarks.report import print_machine, spread, verdict
from loadstone.models.catalog.scan import Catalog
from scripts.harness import Server, chromium

described, tiny = (import_module(f"tests.support.{name}") for name in ("described_gguf", "models"))

FEW, TARGET = 10, 2
QUANTIZATIONS = ("Q3_K_M", "Q4_0", "Q4_K_M", "Q5_K_M", "Q8_0")
VOCABULARY = 248_320  # Qwen3.5's, which has about as many merges
ROWS = "[...document.querySelectorAll('#catalog .row')]"


def fill(folder: Path, count: int) -> None:
    writers = described.write_qwen35, described.write_gemma4, described.write_qwen3_moe
    folder.mkdir(parents=True)
    tiny.write_gguf(folder / "a-tiny.gguf")
    for number in range(count - 1):
        family, quantization = divmod(number, len(QUANTIZATIONS))
        path = folder / f"org{family % 7}" / f"m{family:03}-GGUF" / f"m{family:03}-{QUANTIZATIONS[quantization]}.gguf"
        path.parent.mkdir(parents=True, exist_ok=True)
        writers[family % len(writers)](path)


def choose(control: str, value: str) -> str:
    return (
        f"Object.assign(window['{control}'], {{value: '{value}'}}).dispatchEvent(new Event('input', {{bubbles: true}}))"
    )


def one_round(server: Server, browser: Browser) -> Iterator[tuple[str, float]]:
    with browser.new_page(viewport={"width": 1360, "height": 860}) as page:
        page.goto(server.url)
        page.wait_for_selector("html[data-role]", state="attached")
        page.wait_for_timeout(2000)
        has_fits = f"{ROWS}.length && {ROWS}.slice(0, {FEW}).every((row) => row.querySelector('.fit'))"
        yield "Opening the tab, to a screen of fits", timed(page, "window['models-tab-button'].click()", has_fits)
        page.wait_for_selector("#catalog[aria-busy=false]")
        shows_it = f"window['model-pane'].dataset.shows === {ROWS}[3].dataset.name"
        yield "Selecting a model, to its plan", timed(page, f"{ROWS}[3].click()", shows_it)
        yield "Sorting", timed(page, choose("model-order", "largest"), f"{ROWS}[0].dataset.name !== 'a-tiny.gguf'")
        yield "Searching", timed(page, choose("model-search", "tiny"), f"{ROWS}.length === 1")
        load = f"{ROWS}[0].querySelector('[data-model-do=load]').click()"
        yield "Loading a tiny model", timed(page, load, f"{ROWS}[0].querySelector('.fit.loaded')")
        server.unload()


def seconds_for_a_header(folder: Path) -> float:
    folder.mkdir()
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", "qwen35")
    writer.add_token_list([f"token{number}" for number in range(VOCABULARY)])
    writer.add_token_merges([f"token {number}" for number in range(VOCABULARY)])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    described.write_qwen35(folder / "tensors.gguf")
    started = time.perf_counter()
    Catalog([folder]).scan()
    return time.perf_counter() - started


def main(scratch: Path, many: int, rounds: int) -> int:
    print_machine()
    sizes = {"few": FEW, "many": many}
    for size, count in sizes.items():
        fill(scratch / size / "models", count)
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with chromium() as browser:
        for size in [*sizes] * rounds:
            (scratch / size / "data" / "models.json").unlink(missing_ok=True)  # or it would start by loading the last
            with Server(scratch / size, "--no-spare-worker") as server:
                for label, taken in one_round(server, browser):
                    seconds[label][size].append(taken)
    ratios = []
    for label, times in seconds.items():
        ratios.append(statistics.median(times["many"]) / statistics.median(times["few"]))
        print(f"{label:40} {spread(times['few'], 3)} s   {spread(times['many'], 3)} s   {ratios[-1]:.2f} times")
    print(f"The first look at the folder: {seconds_for_a_header(scratch / 'one'):.3f} s for each model")
    return verdict(f"At worst {max(ratios):.2f} times as long, against a target of {TARGET}", max(ratios) <= TARGET)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        raise SystemExit(main(Path(folder), arguments.models, arguments.rounds))
