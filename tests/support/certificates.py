"""An authority, a certificate for each node of the tests' cluster, and one for a client."""

import trustme

#: The third is for a name that nobody dials.
NAMES = {"node1": "localhost", "node2": "127.0.0.1", "node3": "elsewhere.example"}


class Certificates:
    def __init__(self, folder):
        self.folder = folder
        self.authority = trustme.CA()
        self.ca, self.other_ca = folder / "ca.pem", folder / "other-ca.pem"
        self.authority.cert_pem.write_to_path(self.ca)
        trustme.CA().cert_pem.write_to_path(self.other_ca)
        self.client = self.issue("client.example", common_name="guest")

    def issue(self, name, **options):
        path = self.folder / f"{name}.pem"
        self.authority.issue_cert(name, **options).private_key_and_cert_chain_pem.write_to_path(
            path
        )
        return path

    def settings_of(self, node):
        pem = self.issue(NAMES[node.name.partition("@")[0]])
        demanding = node.name.startswith("node2")
        return {
            "listeners.ssl.1": f"127.0.0.1:{node.tls_port}",
            "ssl_options.cacertfile": self.ca,
            "ssl_options.certfile": pem,
            "ssl_options.keyfile": pem,
            "ssl_options.verify": "verify_peer",
            "ssl_options.fail_if_no_peer_cert": str(demanding).lower(),
            # TLS 1.3 refuses a client after its handshake, so a reset can overtake the reason.
            **({"ssl_options.versions.1": "tlsv1.2"} if demanding else {}),
            "ssl_cert_login_from": "common_name",
            "auth_mechanisms.1": "PLAIN",
            "auth_mechanisms.2": "AMQPLAIN",
            "auth_mechanisms.3": "EXTERNAL",
        }
