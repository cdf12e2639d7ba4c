"""Reading a dashboard without a browser."""

import base64
import gzip
import re


def unpacked_html(path):
    """The page's HTML, with the parts that its script unpacks on demand put in their places."""
    return re.sub(
        r'<div data-packed="(.*?)"></div>',
        lambda found: gzip.decompress(base64.b64decode(found[1])).decode(),
        path.read_text(encoding="utf-8"),
    )
