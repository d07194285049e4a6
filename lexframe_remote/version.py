VERSION = "0.1.0"
JSON_SCHEMA = 1
# The versions that the remote tests have run: the client's, and the server's.
RUN_WITH = {"nnsight": "0.8.1", "ndif": "0.1.2"}
