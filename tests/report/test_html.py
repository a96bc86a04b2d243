import html
import json
import re
import shutil
import subprocess

import pytest
import torch
from torch import nn

import fxmem
from tests.report.pictures import NAMES, odd_report

pytest.importorskip("pygraphviz", minversion="2")
pytest.importorskip("matplotlib")

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

# Text is clipped if it leaves its picture, or in a heatmap its box.
PROBE = """<script>
const within = (part, whole) => {
  const [a, b] = [part.getBoundingClientRect(), whole.getBoundingClientRect()];
  return a.left > b.left - 1 && a.right < b.right + 1 && a.top > b.top - 1 && a.bottom < b.bottom + 1;
};
const holder = text => text.closest(".node")?.querySelector("path") ?? text.closest("svg");
addEventListener("load", () => {
  const texts = [...document.querySelectorAll("svg text")], page = document.documentElement;
  document.title = JSON.stringify({
    ran: "ran" in window,
    foreign: document.querySelectorAll("img, iframe, b, link, [src]").length,
    scripts: document.scripts.length,
    heights: [...document.querySelectorAll("svg")].map(svg => svg.getBoundingClientRect().height),
    drawn: texts.map(text => text.textContent.trim()),
    clipped: texts.filter(text => !within(text, holder(text))).map(text => text.textContent),
    scrolls: page.scrollWidth > page.clientWidth,
  });
});
</script>"""


def seen_in_chromium(page, folder, width):
    """Return what the probe saw. The page's policy is taken out, so that only its escaping protects it."""
    markup, count = re.subn(r'<meta http-equiv="Content-Security-Policy".*>', lambda _: PROBE, page, count=1)
    assert count
    (folder / "probed.html").write_text(markup, "utf-8")
    offline = [
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--no-proxy-server",
    ]
    flags = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={folder / 'profile'}", *offline]
    command = [
        CHROMIUM,
        *flags,
        f"--window-size={width},900",
        "--dump-dom",
        (folder / "probed.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.decode()
    return json.loads(html.unescape(re.search(r"<title>(.*?)</title>", dom)[1]))


def test_the_page_has_everything_and_refers_to_nothing_outside(tmp_path):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(2)))
    report = fxmem.analyze(model, torch.randn(8192, 64), device="cpu")
    page = report.save(tmp_path / "report.html").read_text("utf-8")
    assert page.count("<svg") == 2 and "left out" not in page
    assert report.advice.sections() and all(each.as_html() in page for each in report.advice.sections())
    for title in ("predicted peak", "At the peak", "Largest tensors", "Modules at the peak"):
        assert title in page
    assert not re.search(r'<script|(?:href|src)="(?!#)|url\((?!#)|@import', page)


@pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on the PATH")
def test_in_a_narrow_browser_names_stay_text_and_nothing_is_clipped(tmp_path):
    report = odd_report("</title><script>ran=1</script> $^$")
    page = report.save(tmp_path / "report.html", depth=1, before=report).read_text("utf-8")
    seen = seen_in_chromium(page, tmp_path, width=600)
    assert (seen["ran"], seen["foreign"], seen["scripts"]) == (False, 0, 1)
    assert len(seen["heights"]) == 2 and min(seen["heights"]) > 200
    assert set(NAMES) <= set(seen["drawn"])
    assert (seen["clipped"], seen["scrolls"]) == ([], False)
