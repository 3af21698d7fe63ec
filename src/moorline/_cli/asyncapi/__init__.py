"""``moorline asyncapi``: a service as an AsyncAPI document."""
