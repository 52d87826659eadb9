"""Checking a page's accessibility with axe-core."""

from axe_playwright_python.sync_playwright import Axe

# To preload a sheet with an @import, axe would add a <style>, which the pages' policy forbids.
OPTIONS = {"resultTypes": ["violations"], "preload": False}


def serious_faults(page, within=None):
    """The serious faults that axe-core finds in the page, in the light and the dark scheme."""
    found = []
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        for fault in Axe().run(page, within, OPTIONS).response["violations"]:
            if fault["impact"] in ("serious", "critical"):
                found += [(scheme, fault["id"], node["html"][:120]) for node in fault["nodes"]]
    return found
