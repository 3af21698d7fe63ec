"""The asyncio API: a bus, and the workers that it runs."""
