"""Write a release's literals: ``python -m tests.formats.freeze VERSION``, on RabbitMQ 4.

It runs the release itself, from git history, and leaves alone the files that are there already.
"""

import json
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from moorline.testing import Cluster
from tests.formats import literals, releases, scenarios
from tests.formats.broker import Broker
from tests.formats.database import Database
from tests.support.databases import KINDS, Servers


def main(release):
    with ExitStack() as stack:
        installed = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        process = stack.enter_context(releases.running(releases.install(release, installed)))
        cluster, servers = stack.enter_context(Cluster(1)), stack.enter_context(Servers())
        places = {installed: "/srv/lib", releases.HERE: "/srv/shop"}
        places[f'"{socket.gethostname()}:'] = '"host1:'

        def freeze(name, scenario, *given, brokers=1):
            file = literals.FROZEN / release / f"{name}.json"
            if not file.exists():
                with ExitStack() as step:
                    hosts = [step.enter_context(Broker(cluster)) for _ in range(brokers)]
                    step.callback(process.reset)
                    found = {"frozen_at": int(time.time())} | scenario(process, *hosts, *given)
                text = json.dumps(found, indent=1, ensure_ascii=False)
                for place, stand_in in places.items():
                    text = text.replace(str(place), stand_in)
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text + "\n")
            return literals.load(release, name)

        def database(kind):
            return Database(servers.new_database(kind))

        sending = freeze("sending", scenarios.sending)
        messages = freeze("serving", scenarios.serving, sending) | sending
        tables = {kind: freeze(kind, scenarios.storing, database(kind), messages) for kind in KINDS}
        freeze("abandoning", scenarios.abandoning, database("sqlite"), messages | tables["sqlite"])
        freeze("linking", scenarios.linking, brokers=2)
        freeze("bridging", scenarios.bridging, brokers=2)


if __name__ == "__main__":
    main(sys.argv[1])
