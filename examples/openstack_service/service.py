"""A service in OpenStack's style. Nothing in it knows which driver it runs on.

    python service.py --config-file service.conf serve
    python service.py --config-file service.conf call

Change rabbit:// to moorline:// in service.conf, and restart either side or both. It needs
moorline's oslo extra.
"""

import logging
import signal
import sys

import oslo_messaging
from oslo_config import cfg

TARGET = oslo_messaging.Target(topic="compute", server="host1", version="1.0")


class Compute:
    def reboot(self, context, instance):
        return f"rebooted {instance} for {context['project']}"


def main():
    logging.basicConfig(level=logging.INFO)
    cfg.CONF.register_cli_opt(cfg.StrOpt("role", positional=True, choices=["serve", "call"]))
    cfg.CONF(sys.argv[1:])
    transport = oslo_messaging.get_rpc_transport(cfg.CONF)
    if cfg.CONF.role == "call":
        client = oslo_messaging.get_rpc_client(transport, TARGET)
        print(client.call({"project": "demo"}, "reboot", instance="vm1"))
    else:
        stop = {signal.SIGTERM, signal.SIGINT}
        signal.pthread_sigmask(signal.SIG_BLOCK, stop)
        server = oslo_messaging.get_rpc_server(transport, TARGET, [Compute()])
        server.start()
        print("serving", flush=True)
        signal.sigwait(stop)
        server.stop()
        server.wait()
    transport.cleanup()


if __name__ == "__main__":
    main()
