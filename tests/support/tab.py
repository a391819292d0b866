"""Our page on a real TensorBoard, as a user meets it, and a small real job to look at."""

import base64
import csv
from urllib.parse import quote, urlencode

import torch
from playwright.sync_api import expect
from torch import nn

from monitor import TrainerMon

_READ_PIXEL = """async (png) => {
    const bytes = Uint8Array.from(atob(png), (c) => c.charCodeAt(0));
    const canvas = new OffscreenCanvas(1, 1).getContext("2d");
    canvas.drawImage(await createImageBitmap(new Blob([bytes])), 0, 0);
    return `rgb(${canvas.getImageData(0, 0, 1, 1).data.slice(0, 3).join(", ")})`;
}"""


class Tab:
    def __init__(self, page, board=None, folder=None, url=None, framed=False, **link):
        """`framed` is with TensorBoard's own page around ours, which takes most of the time to load."""
        link |= {"run": board.run_id(folder)} if folder else {}
        fields = urlencode({f"tm.{key}": value for key, value in link.items()}, quote_via=quote)
        entry = "" if framed else "data/plugin_entry.html?name=trainermon"
        page.goto(url or f"{board.url}{entry}#trainermon" + (f"&tm=1&{fields}" if link else ""))
        self.page, self.frame = page, page.frame_locator("iframe") if framed else page
        self.alerts = self.frame.get_by_role("alert")
        self.verdict, self.preview = self.region("Verdict"), self.region("Chosen layer")
        self.heatmap = Grid(self, self.region("Heatmap"))
        self.reset = self.button("Reset zoom")
        self.settle()

    def region(self, name):
        return self.frame.get_by_role("region", name=name, exact=True)

    def button(self, name):
        return self.frame.get_by_role("button", name=name, exact=True)

    def picker(self, label):
        return self.frame.get_by_role("combobox", name=label, exact=True)

    def box(self, label):
        return self.frame.get_by_role("spinbutton", name=label, exact=True)

    def settle(self):
        expect(self.frame.locator("main:not([aria-busy])")).to_have_count(1)

    def open(self, view):
        self.frame.get_by_role("tab", name=view).click()
        self.settle()

    def press(self, name):
        self.button(name).click()
        self.settle()

    def pick(self, label, value):
        self.picker(label).select_option(value)
        self.settle()

    def enter(self, label, number):
        self.box(label).fill(str(number))
        self.box(label).press("Enter")
        self.settle()

    def expect_view(self, view):
        expect(self.frame.get_by_role("tab", selected=True)).to_contain_text(view)
        self.settle()

    def download(self, within):
        """The rows behind the first CSV button."""
        self.settle()
        with self.page.expect_download() as started:
            within.get_by_role("button", name="as CSV").first.click()
        self.downloaded = started.value.suggested_filename
        with open(started.value.path(), encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))


class Grid:
    """A heatmap."""

    def __init__(self, tab, element):
        self.tab, self.page, self.element = tab, tab.page, element
        self.names = element.get_by_role("option")
        self.chosen = element.get_by_role("option", selected=True)
        self.cells, self.tooltip, self.legend = map(element.locator, (".grid .plot", ".tooltip", ".legend"))

    def name(self, text):
        return self.names.and_(self.element.get_by_title(text, exact=True))

    def shown(self):
        return self.cells.evaluate("plot => plot.layout.xaxis.range")

    def point(self, name, x):
        """Where the cell is on the screen."""
        self.tab.settle()
        row, box, (left, right) = self.name(name).bounding_box(), self.cells.bounding_box(), self.shown()
        return box["x"] + box["width"] * (x - left) / (right - left), row["y"] + row["height"] / 2

    def colour_at(self, name, x):
        """Read from the screen."""
        left, top = self.point(name, x)
        shot = self.page.screenshot(clip={"x": left, "y": top, "width": 1, "height": 1})
        return self.page.evaluate(_READ_PIXEL, base64.b64encode(shot).decode())

    def hover(self, name, x):
        self.page.mouse.move(*self.point(name, x))
        expect(self.tooltip).to_be_visible()

    def click(self, name, x):
        self.hover(name, x)
        self.page.mouse.click(*self.point(name, x))
        self.page.wait_for_timeout(400)  # until it can no longer become a double click
        self.tab.settle()

    def drag(self, name, first, last):
        start, end = self.point(name, first), self.point(name, last)
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=5)
        self.page.mouse.up()
        expect(self.tab.reset).to_be_enabled()
        self.page.wait_for_timeout(400)  # or plotly takes the next press for a double click
        self.tab.settle()


class Root(nn.Module):
    offset = 100.0

    def forward(self, x):
        return (x + self.offset).sqrt()


class Job:
    """Real training, recorded by the monitor. After `spoil`, `root` takes the root of a negative number."""

    def __init__(self, directory, root_name="root", **config):
        torch.manual_seed(0)
        self.root, self.model, self.losses = Root(), nn.Sequential(), []
        for name, module in {"fc1": nn.Linear(4, 8), root_name: self.root, "fc2": nn.Linear(8, 1)}.items():
            self.model.add_module(name, module)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.monitor = TrainerMon({"output_dir": str(directory), **config}).monitor(self.model, self.optimizer)

    def train(self, steps):
        for _ in range(steps):
            loss = self.model(torch.randn(16, 4)).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.monitor.log(loss=loss)
            self.losses.append(loss.item())
        self.monitor.flush()

    def spoil(self):
        self.root.offset = 0.0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.monitor.close()
