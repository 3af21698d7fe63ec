"""What releases store and send, and that today's code still works beside them.

These tests must pass unchanged however the source is rearranged. So they use moorline's public API
only, and look at brokers and databases with pika, Proton and SQLAlchemy. If one fails, change the
code: never a file under ``frozen/``, which describes what is running in other people's systems.

To add a release, list it in ``releases.py`` and run ``python -m tests.formats.freeze VERSION``.
"""
