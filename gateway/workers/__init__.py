"""A model in another process: a child of this one, or replicas on Ray Serve.

`client.ReplicaClient` calls `replica.Replica`, with the messages of `protocol`, over either.
"""
