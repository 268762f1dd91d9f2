"""Makes pages of the README and the notebooks for MkDocs, so that each is written once."""

import pathlib
import re
from collections.abc import Iterator

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter

ROOT = pathlib.Path(__file__).parent.parent


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, content in _generated():
        files.append(File.generated(config, path, content=content))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Links are written for the repository. On the site, docs/ is the root."""
    markdown = re.sub(r"\]\((docs/|\.\./(?=notebooks/))", "](", markdown)
    return markdown.replace(".ipynb)", ".md)").replace("](LICENSE)", "](LICENSE.txt)")


def _generated() -> Iterator[tuple[str, bytes]]:
    yield "index.md", (ROOT / "README.md").read_bytes()
    yield "LICENSE.txt", (ROOT / "LICENSE").read_bytes()
    exporter = MarkdownExporter()
    for notebook in (ROOT / "notebooks").glob("*.ipynb"):
        page, resources = exporter.from_filename(notebook, {"unique_key": notebook.stem})
        yield f"notebooks/{notebook.stem}.md", page.encode()
        for name, picture in resources["outputs"].items():
            yield f"notebooks/{name}", picture
