"""Loading a generated page in headless Chromium."""

import os
import shutil
import subprocess

import lxml.html
import pytest

MARKUP_CLASSES = ["<script>document.title='ran'</script>", "红细胞 $x_$"]
MARKUP_NAME = "<img src=x onerror=\"document.title='ran'\">"
_OFFLINE_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


def parse_page(path, _profile_directory=None):
    return lxml.html.fromstring(path.read_text(encoding="utf-8"))


def load_page_in_browser(path, profile_directory):
    browser = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    root_flags = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    flags = *_OFFLINE_FLAGS.split(), *root_flags, f"--user-data-dir={profile_directory}"
    command = [browser, "--headless", *flags, "--dump-dom", path.as_uri()]
    process = subprocess.run(command, capture_output=True, check=True, timeout=90, encoding="utf-8")
    return lxml.html.fromstring(process.stdout)


PARAMETRIZE_LOADERS = pytest.mark.parametrize("load_page", [parse_page, load_page_in_browser])


def assert_is_static(page, title):
    """Check that no name became an element, and that the page needs no other file."""
    assert page.findtext("head/title") == title
    assert not page.xpath("//script | //img")
    links = page.xpath("//@*[contains(name(), 'href') or name() = 'src']")
    assert all(link.startswith(("data:", "#")) for link in links)
