"""Reads a run's report back."""

from collections import Counter
from xml.etree import ElementTree


class Page:
    def __init__(self, folder):
        self.source = (folder / "report.html").read_text("utf-8")
        # The body closes every tag, so the strict parser also proves that nothing broke out of one.
        self.body = ElementTree.fromstring(
            self.source[self.source.index("<body>") :].removesuffix("</html>\n")
        )
        self.text = " ".join(text for text in self.body.itertext() if text.strip())
        self.headings = [heading.text for heading in self.body.iter("h2")]

    @property
    def matrix(self):
        """The counts that are not zero, by the names of the true and the chosen class."""
        rows = [row for row in self.body.iter("tr") if row.find("th[@scope='row']") is not None]
        names = [row.findtext("th/bdi") for row in rows]
        return +Counter(
            {
                (wanted, chosen): int(cell.text.replace(",", ""))
                for wanted, row in zip(names, rows, strict=True)
                for chosen, cell in zip(names, row.findall("td")[:-1], strict=True)
            }
        )

    def table(self, heading):
        (card,) = (card for card in self.body.iter("section") if card.findtext("h2") == heading)
        return [["".join(cell.itertext()) for cell in row] for row in card.iter("tr")][1:]


def counted(wanted, chosen, name=str):
    return Counter((name(int(a)), name(int(b))) for a, b in zip(wanted.ravel(), chosen.ravel(), strict=True))
