"""The limits that keep the code easy to find one's way in."""

from collections import Counter
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]


def test_no_import_circle_has_more_than_four_files():
    """Imports for type checking and those inside functions count too."""
    graph = grimp.build_graph("onward", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}

    def reached_from(module):
        reached, pending = set(), [module]
        while pending:
            new = imports[pending.pop()] - reached
            reached |= new
            pending += new
        return reached

    reach = {module: reached_from(module) for module in imports}
    circles = ([other for other in reach[module] if module in reach[other]] for module in imports)
    assert len(largest := max(circles, key=len)) <= 4, sorted(largest)


def test_no_folder_has_more_than_fifteen_files():
    files = (path for top in ("onward", "benchmarks", "docs", "tests") for path in (ROOT / top).rglob("*"))
    counts = Counter(path.parent for path in files if path.suffix in (".py", ".c", ".h", ".md"))
    assert {str(folder): count for folder, count in counts.items() if count > 15} == {}
