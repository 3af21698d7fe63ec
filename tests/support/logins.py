"""Logins with few permissions, and policies, as an operator would make them."""

import secrets

import pytest


class Operator:
    def __init__(self, cluster, vhost):
        self.cluster, self.vhost = cluster, vhost
        self.management = f"http://127.0.0.1:{cluster.nodes[0].management_port}"

    def add_user(self, tags=""):
        name = f"user-{secrets.token_hex(4)}"
        self.cluster.api("PUT", f"users/{name}", {"password": "secret", "tags": tags})
        return name

    def url_of(self, user):
        return self.cluster.url_for(vhost=self.vhost).replace("guest:guest", f"{user}:secret")

    def login(self, configure="^$", write="^$", read="^$", tags=""):
        """The URL of a new user."""
        rights = {"configure": configure, "write": write, "read": read}
        self.cluster.api("PUT", f"permissions/{self.vhost}/{(user := self.add_user(tags))}", rights)
        return self.url_of(user)

    def set_policy(self, definition, name="theirs", pattern=".*", kind="policies"):
        policy = {"pattern": pattern, "definition": definition, "apply-to": "queues"}
        self.cluster.api("PUT", f"{kind}/{self.vhost}/{name}", policy)

    def names(self, kind):
        return {each["name"] for each in self.cluster.api("GET", f"{kind}/{self.vhost}")}


@pytest.fixture(name="operator")
def operator_fixture(cluster, moorline_vhost):
    return Operator(cluster, moorline_vhost)
