"""Read a report's page back into its text, tables and charts."""

import base64
from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), []
        self.charts = {}
        """By title: the SVG of each panel."""
        self.tables = {}
        """By caption: the rows of the last such table."""
        self.attributes = {}
        """By caption and text: the attributes of the last such cell."""
        self._caption = self._cell = None
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        if source := attributes.get("src"):
            svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"), validate=True)
            self.charts.setdefault(attributes["alt"].removesuffix(" by step"), []).append(svg.decode())
        elif tag in ("summary", "th", "td"):
            self._cell = len(self.text), attributes
        elif tag == "table":
            self.tables[self._caption] = []
        elif tag == "tr":
            self.tables[self._caption].append([])

    def handle_endtag(self, tag):
        if tag in ("summary", "th", "td"):
            start, attributes = self._cell
            text = "".join(self.text[start:])
            if tag == "summary":
                self._caption = text
            else:
                self.tables[self._caption][-1].append(text)
                self.attributes[self._caption, text] = attributes

    def handle_data(self, data):
        self.text.append(data)
