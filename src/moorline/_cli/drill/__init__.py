"""Fault drills: a workload, faults, a history, and a checker that holds it to the guarantees.

One workload and one checker serve two stages: ``real`` is a throw-away RabbitMQ cluster with a
process for each role, and ``simulation`` is ``memory://`` in virtual time.
"""

from importlib.util import find_spec

from moorline._errors import MissingExtra

for _package in ("jinja2", "psutil", "sqlalchemy"):
    if find_spec(_package) is None:
        raise MissingExtra(_package, "drill")
