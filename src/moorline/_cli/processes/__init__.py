"""Worker processes under a supervisor, for ``moorline run --processes`` and ``--reload``.

A worker is the supervisor's own command line, run again with ``VARIABLE`` set. Nothing is forked,
so no thread or connection is inherited, the code is read afresh, and whatever prepared the first
process, such as ``manage.py``, prepares each of the others.

``VARIABLE`` names two file descriptors. The first is a pipe that nobody writes to, and which ends
when the supervisor does. The second is a socket for lines of JSON: the supervisor asks
``[number, question]``, and the worker answers ``[number, answer]`` or tells ``[0, state]``.
"""

VARIABLE = "MOORLINE_SUPERVISOR"
