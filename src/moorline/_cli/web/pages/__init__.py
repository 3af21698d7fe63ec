"""Each module's ``install`` adds its routes. A GET changes nothing: the guard relies on that."""

from moorline._cli.web.pages import dead, overview

PAGES = (overview, dead)
