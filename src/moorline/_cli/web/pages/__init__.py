"""Each module's ``install`` adds its routes. A GET changes nothing: the guard relies on that."""

from moorline._cli.web.pages import dead, event_map, links, outboxes, overview, tail, timers

PAGES = (overview, dead, outboxes, links, timers, tail, event_map)
